"""Finding error messages that were stored in place of replies. A real reply may itself be about an error."""

import re
from collections.abc import Iterable

_NOTHING = re.compile(r"none|null|nil|nan|#?n/a|<na>|undefined|\[object object\]", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"((api|llm|model|call|request|generation|inference|response|output|content|server|internal|unknown|connection) )*"
    r"(err|error|exception|failed|failure|time ?out|timed out|rate limit(ed)?|skipped|missing|empty|none|null"
    r"|no (response|reply|output|content|answer)( (received|generated|returned))?)( \d{3})?"
    r"|(content|response) (filter(ed)?|blocked)|blocked|filtered",
    re.IGNORECASE,
)
_AROUND = " $*#_!<>[](){}|-"

_STATUS = (
    r"bad request|unauthori[sz]ed|forbidden|not found|request time-?out|too many requests|internal server error"
    r"|bad gateway|service unavailable|gateway time-?out|(client|server) error|resource.exhausted|unavailable"
)
_ERROR_OPENING = re.compile(
    r"[\[<($*]+[\w ]{0,20}(?<!\bt)(error|exception|failed)\b"  # [ERROR] ..., <API error: ...>
    r"|(\w+ ){0,3}(error|exception)( [\w']+){0,5} ?(:|\(| - |\.?\Z)"  # Error code: 429 - ...
    r"|(\w+ ){0,3}failed(:|\.| (to|after|with) )"  # Request failed: ...
    r"|[\w.]+(?-i:Error|Exception|Timeout|Exhausted)[:(]"  # openai.RateLimitError: ...
    r"|traceback \(most recent call last\)|https?connectionpool\(|error during api call"
    rf"|(http\S* )?(error )?[45]\d\d:? ({_STATUS})( ?[:.-]| for url|\Z)|http [45]\d\d(:|\Z)"
    r"|(rate limit (exceeded|reached)|request timed out|too many requests|service unavailable|max retries exceeded"
    r"|you exceeded your current quota|the server had an error)([.:,]| for | with | while |\Z)"
    r"|the response was filtered due to",
    re.IGNORECASE,
)
_OF_A_CALL = re.compile(
    r"\bapi|\b[45]\d\d\b|http|rate.?limit|time.?out|timed out|connect|quota|overload|retries|server|unavailable"
    r"|too many requests|throttl|context.(length|window)|out of memory|cuda|openai|anthropic|litellm|nonetype"
    r"|content.(filter|management|policy)|(generat|get|call|process)\w* (a |the )?(response|reply|model|request)"
    r"|(request|generation|call|inference) (failed|error)|no response|(unknown|unexpected) error|went wrong"
    r"|error occurred",
    re.IGNORECASE,
)
_EXPLAINS = re.compile(
    r"\bI\b|\b(means|happens|occurs|indicates|usually|typically|is (raised|thrown|caused|returned)|to (fix|solve)"
    r"|here(['’]s| is| are)|tells you|you(['’]ve|['’]re| can| should| need| are| have))\b|```",
    re.IGNORECASE,
)
_ASKS_OF_ERRORS = re.compile(
    r"(?-i:Error)|\b(error|exception|traceback|terminal\b|console\b|http\b|time.?out|rate.?limit|[45]\d\d\b)",
    re.IGNORECASE,
)
_SDK_ERROR = re.compile(r"""error code: \d{3} - \{|\{['"](error|type|message)['"]:""", re.IGNORECASE)
_PLAINLY_AN_ERROR = re.compile(
    r"(\W*(error|exception)\W*[:\]]|\w+(error|exception)[:(])[^\n]*[^\n.!?]", re.IGNORECASE
)


def _is_failure(text: str, prompt: str) -> bool:
    """Whether the whole text is a placeholder such as `$ERROR$`, or the message of a call that failed.

    A text that explains an error, or that may be the error message which the prompt asked for, is a reply.
    """
    words = text.strip(_AROUND).replace("_", " ")
    if _NOTHING.fullmatch(text) or (len(words) < 60 and _PLACEHOLDER.fullmatch(words)):
        return True
    if not _ERROR_OPENING.match(text):
        return False
    if _SDK_ERROR.search(text[:200]) and text.endswith(("}", ")", "]")):
        return True
    if _EXPLAINS.search(text) or _ASKS_OF_ERRORS.search(prompt):
        return False
    if _OF_A_CALL.search(text):
        return "\n\n" not in text or text.startswith("Traceback")
    return bool(_PLAINLY_AN_ERROR.fullmatch(text)) and "code" not in prompt.lower()


def failures(outputs: Iterable[tuple[str, str]]) -> set[str]:
    """Return the texts that are error messages, given (text, prompt) pairs. One such pair decides for that text."""
    return {text for text, prompt in outputs if _is_failure(text, prompt)}
