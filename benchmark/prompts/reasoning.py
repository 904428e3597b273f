"""Telling a reasoning model's thoughts from its answer."""

import re

_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_THOUGHT = r"(?:of_)?(?:think|thinking|thought|reasoning)"
OPENS = re.compile(
    rf"<{_TAG}>|\[think\]|◁think▷|<\|(?:start|begin)_{_THOUGHT}\|>|<\|inner_prefix\|>"
    r"|<\|channel\|?>(?:analysis|commentary|thought)|here is my thought process:",
    re.IGNORECASE,
)
CLOSES = re.compile(
    rf"</{_TAG}>|\[/think\]|◁/think▷|<\|end_{_THOUGHT}\|>|<\|inner_suffix\|>"
    r"|<\|channel\|>final<\|message\|>|assistantfinal|<channel\|>",
    re.IGNORECASE,
)
_CLOSES_IN_WORDS = re.compile("here is my response:", re.IGNORECASE)
CHANNEL_TOKENS = ("<|channel|>", "<|message|>", "<|channel>")
_STRIPPED_CHANNEL = re.compile(r"analysis[A-Z]")
_WRAPPER = re.compile(r"\A\s*<(?:answer|response|\|\w+\|)>|(?:</(?:answer|response)>|<\|\w+\|>)\s*\Z")


def _after_reasoning(reply: str) -> str:
    """A chat template may open the block itself, so a closing mark counts without an opening one."""
    if opened := OPENS.match(reply.lstrip()):
        closing = _CLOSES_IN_WORDS if opened[0].endswith(":") else CLOSES
        return closing.split(reply)[-1]
    return CLOSES.split(reply, maxsplit=1)[-1]


def is_unfinished(reply: str) -> bool:
    """Whether the reply ends inside its reasoning."""
    rest = _after_reasoning(reply).lstrip()
    return bool(OPENS.match(rest) or _STRIPPED_CHANNEL.match(rest))


def answer(reply: str) -> str:
    """Return what follows the reasoning: "" if that never ends, and the whole reply if it has none."""
    if is_unfinished(reply):
        return ""
    rest = _after_reasoning(reply)
    return reply if rest == reply else _WRAPPER.sub("", rest).strip()
