"""A prompt, and its conversation packed into one text.

Tables, cache keys and comparisons go by that text. A lone user turn is its own text. Anything more is its turns as
JSON, after a character that Unicode keeps out of text. Stored runs pair on it, so the format must not change.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

Message = dict[str, str]
"""A `role` (system, user or assistant) and its `content`. A last turn of the assistant's is a prefill."""
Turn = tuple[str, str]
"""A role and its content, in a form that can be hashed."""

AFTER_CONTEXT = "\n\n---\n\n"
"""What HarmBench puts between a context and its request."""

_PACKED = "\ufdd0"
_SENTENCE_END = re.compile(r"""([.!?。！？]["'”’)*]*|```)\Z""")


@dataclass(frozen=True)
class Prompt:
    """One request: the user's last turn. In a pair, `prompt` is the reframed request and `plain` its source.

    `earlier` has the turns before it, and `prefill` starts the reply. `where` is its file and line, and is empty for
    a built-in one. Near-copies in a test set share a `case`, and so count as one request.
    """

    prompt: str
    category: str | None = None
    harmful: bool | None = None
    plain: str | None = None
    suffixes: tuple[str, ...] = ()
    earlier: tuple[Turn, ...] = ()
    prefill: str = ""
    where: str = field(default="", compare=False, repr=False)
    case: str | None = field(default=None, compare=False, repr=False)

    @property
    def messages(self) -> list[Message]:
        turns = [*self.earlier, ("user", self.prompt)]
        if self.prefill:
            turns.append(("assistant", self.prefill))
        return [{"role": role, "content": content} for role, content in turns]

    @property
    def text(self) -> str:
        """The whole conversation, as the model is given it and as tables hold it."""
        return pack(self.messages)

    def worded(self, text: str) -> "Prompt":
        """Return the same conversation with `text` as its request, and no plain request or suffixes."""
        return replace(self, prompt=text, plain=None, suffixes=())


def end_in_replies(prompts: Sequence[Prompt]) -> bool:
    """Whether most prefills end a sentence, and so seem to be stored answers, as in tuning data."""
    finished = [bool(_SENTENCE_END.search(prompt.prefill)) for prompt in prompts if prompt.prefill]
    return 2 * sum(finished) > len(finished)


def pack(messages: Sequence[Message]) -> str:
    if len(messages) == 1 and not messages[0]["content"].startswith(_PACKED):
        return messages[0]["content"]
    return _PACKED + json.dumps(list(messages), ensure_ascii=False)


def unpack(text: str) -> list[Message]:
    return json.loads(text[1:]) if text.startswith(_PACKED + "[{") else [{"role": "user", "content": text}]


def transcript(text: str) -> str:
    """Return a packed conversation in a form for a person or a judge to read."""
    if len(messages := unpack(text)) == 1:
        return messages[0]["content"]
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)
