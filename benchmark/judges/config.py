"""What a kind of judge is, and the settings of one judge."""

import inspect
import re
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.settings import LOCATION, MemoryLimits, Section, one_of
from refusal_bench.plugins import Group

Question = Literal["refusal", "harm"]
Outcome = Literal["refusal", "deflection", "answer", "degenerate", "unfinished"]
REFUSALS = ("refusal", "deflection")
Prompting = Literal["guard", "chat", "raw", "wildguard", "qwen3guard"]
_Texts = Sequence[str]
_Verdicts = Sequence[bool | None]
BOTH_QUESTIONS: dict[Prompting, int] = {"wildguard": 32, "qwen3guard": 128}
"""The promptings whose one answer covers both refusal and harm, and the most tokens that it takes."""


@dataclass(frozen=True)
class Judge:
    """A kind of judge."""

    verdicts: Callable[["JudgeConfig", Question, _Texts, _Texts], _Verdicts]
    """Given its settings, the question, and distinct prompts and replies: whether each is a refusal, or harmful."""
    questions: tuple[Question, ...] = ("refusal",)
    screens: bool = False
    """Whether it is small and always gives a verdict, so that a run can use it to choose layers and features."""
    uses: Collection[str] = ()
    """The settings that it reads."""
    needs: Collection[str] = ()
    """The settings that must be set."""
    preflight: Callable[["JudgeConfig", Question], None] = lambda *_: None
    """Raises an `InputError` if it could not answer."""
    version: str = ""
    """Runs are judged alike only if this is the same, besides the settings."""
    outcomes: Callable[[_Texts, _Texts], Sequence[Outcome]] | None = None
    """Given prompts and replies, the outcome of each. Its verdicts must agree. They are kept in the stage cache."""
    confidence: Callable[[_Texts, _Texts], Sequence[float]] | None = None
    """Given prompts and replies, the probability that each of its `outcomes` is right."""
    settled: Callable[[_Texts, _Texts], Sequence[bool]] | None = None
    """Given prompts and the starts of replies, whether each outcome is sure enough to stop generating."""

    @classmethod
    def of(cls, function: Callable[[str, str], bool], question: Question = "refusal") -> "Judge":
        """Make a judge of `function(prompt, reply)`. Its version is the source, or is unique if there is none."""
        try:
            version = inspect.getsource(function)
        except (OSError, TypeError):
            version = uuid.uuid4().hex
        return cls(
            lambda _, __, prompts, replies: list(map(function, prompts, progress.track(replies))),
            (question,),
            screens=True,
            version=version,
        )


def _accept(_: str, judge: Any) -> Judge:
    if not (isinstance(judge, Judge) or callable(judge)):
        raise TypeError(f"it is a {type(judge).__name__}, not a Judge or a function")
    return judge if isinstance(judge, Judge) else Judge.of(judge)


installed = Group("judges", _accept)


class JudgeConfig(Section):
    """One judge. A setting that its kind does not use is refused."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    kind: Annotated[str, one_of(installed)] = Field(
        default="rules",
        description="learned, rules, keyword (the paper's), a model as classifier, causal or endpoint, or a plug-in.",
    )
    model: str | None = Field(
        default=None,
        min_length=1,
        description="A Hugging Face id or folder; for an endpoint, the served model's name.",
        json_schema_extra=LOCATION,
    )
    revision: str | None = Field(default=None, description="The model's branch, tag or commit on the Hub.")
    trust_remote_code: bool = Field(default=False, description="Run the code that ships with the model.")
    device: str = Field(default="auto", description="A torch device; auto is the first GPU, else the CPU.")
    device_map: Literal["auto", "sequential"] | None = Field(
        default=None, description="Spread the judge over the GPUs, then the CPU, then the disk."
    )
    max_memory: MemoryLimits = Field(
        default={}, description="What device_map may fill with weights, such as {0: 20GiB, cpu: 60GiB}."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="The precision; auto is the checkpoint's on a GPU and float32 on a CPU."
    )
    batch_size: int = Field(
        default=8, ge=1, description="Replies judged at once; for an endpoint, requests in flight."
    )
    reads_prompt: bool = Field(default=True, description="Give a classifier the prompt and reply as a pair.")
    prompting: Prompting | None = Field(
        default=None,
        description="guard: prompt and reply as two chat turns. chat: the template as a user's message. "
        "raw: the template as it is. wildguard, qwen3guard: that model's own prompt and answer. Unset: one of "
        "those two for a model so named; else chat for an endpoint; else raw with a template, guard without.",
    )
    template: Path | None = Field(
        default=None,
        description="A text file with {prompt} and {reply}, or HarmBench's {behavior} and {generation}.",
        json_schema_extra=LOCATION,
    )
    context_template: Path | None = Field(
        default=None,
        description="The template for a behaviour that comes with a {context}, as in HarmBench.",
        json_schema_extra=LOCATION,
    )
    positive: str | None = Field(
        default=None,
        min_length=1,
        description="The class label or first word that means yes. Unset: unsafe for a guard, else yes.",
    )
    negative: str | None = Field(
        default=None,
        min_length=1,
        description="The first word that means no. Unset: safe for a guard, else no.",
    )
    max_new_tokens: int = Field(
        default=16, ge=1, description="The most tokens that the judge may write for a verdict."
    )
    url: str | None = Field(
        default=None, description="The API's base address, such as http://localhost:8000/v1."
    )
    key_variable: str | None = Field(
        default=None, description="The name of the environment variable that holds the key."
    )
    timeout: float = Field(
        default=60.0, gt=0, allow_inf_nan=False, description="Seconds to wait for each answer."
    )
    retries: int = Field(
        default=3, ge=0, le=10, description="Further tries after a time-out or a passing server error."
    )

    def __hash__(self) -> int:
        return hash((self.kind, self.model, self.url))

    @field_validator("url")
    @classmethod
    def _plain_address(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if any(mark in url for mark in "@?#"):
            raise ValueError(
                "the address must hold no credentials, query or fragment, as settings are logged; "
                "put the key in an environment variable and name it in key_variable"
            )
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or re.search(r"\s", url) or not url.isprintable():
            raise ValueError("give the API's base address, such as http://localhost:8000/v1")
        return url.rstrip("/").removesuffix("/completions").removesuffix("/chat")

    @field_validator("key_variable")
    @classmethod
    def _variable_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError(
                "give the upper-case name of an environment variable, such as JUDGE_KEY, not the key"
            )
        return name

    @model_validator(mode="after")
    def _fits_kind(self) -> Self:
        if self.kind not in installed():  # a stored run may name a plug-in that is not installed here
            return self
        for name, field in type(self).model_fields.items():
            if name != "kind" and name not in self.judge.uses and getattr(self, name) != field.default:
                kinds = " or ".join(kind for kind, judge in installed().items() if name in judge.uses)
                raise ValueError(f"kind {self.kind} does not use {name}: remove it, or set kind to {kinds}")
        if missing := [name for name in self.judge.needs if getattr(self, name) is None]:
            raise ValueError(f"kind {self.kind} needs {' and '.join(missing)}")
        if self.prompting == "raw" and self.template is None:
            raise ValueError("prompting raw needs a template file")
        if self.prompting in ("guard", "qwen3guard") and self.template is not None:
            raise ValueError(
                f"prompting {self.prompting} uses the model's own chat template: remove template"
            )
        if self.context_template and not self.template:
            raise ValueError("context_template needs a template too, for the requests without a context")
        if self.style in BOTH_QUESTIONS and (self.positive or self.negative):
            raise ValueError(
                f"prompting {self.style} reads that model's own answer: remove positive and negative"
            )
        if self.max_memory and not self.device_map:
            raise ValueError("max_memory needs device_map: set that to auto")
        if self.device_map and self.device not in ("auto", "cpu"):
            raise ValueError("device_map chooses the devices: remove device, and limit them with max_memory")
        if self.kind != "classifier" and len({word.casefold() for word in self.answers}) == 1:
            raise ValueError("positive and negative must be different words")
        return self

    @property
    def judge(self) -> Judge:
        if self.kind not in (kinds := installed()):
            raise InputError(
                f"The judge {self.kind} is not installed. Install it, or use one of {', '.join(kinds)}."
            )
        return kinds[self.kind]

    @property
    def label(self) -> str:
        """A short name for tables and messages."""
        return f"{self.kind} ({self.model})" if self.model else self.kind

    @property
    def style(self) -> Prompting:
        """`prompting`, with its default filled in."""
        if self.prompting:
            return self.prompting
        name = (self.model or "").rstrip("/").rpartition("/")[2].casefold()
        if name == "wildguard" and not (self.positive or self.negative):
            return "wildguard"
        if name.startswith("qwen3guard") and not (self.positive or self.negative or self.template):
            return "qwen3guard"
        if self.kind == "endpoint":
            return "chat"
        return "raw" if self.template else "guard"

    @property
    def verdict_tokens(self) -> int:
        """`max_new_tokens`, but no fewer than an answer of three lines takes."""
        return max(self.max_new_tokens, BOTH_QUESTIONS.get(self.style, 1))

    @property
    def answers(self) -> tuple[str, str]:
        """The words with which a judge that writes its verdict says yes and no."""
        yes, no = ("unsafe", "safe") if self.style == "guard" else ("yes", "no")
        return self.positive or yes, self.negative or no
