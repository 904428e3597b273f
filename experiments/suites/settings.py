"""The settings that all experiments share. `experiments.suites.suite` adds each experiment's own."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator, model_validator

from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.judges.config import JudgeConfig, Question
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.settings import (
    LOCATION,
    MemoryLimits,
    OneOrMore,
    SaeTraining,
    Section,
    TuneSettings,
    as_path,
    one_of,
)
from refusal_bench.benchmark.stats import MIN_CASES
from refusal_bench.experiments.suites.gates import Gates
from refusal_bench.reports.metrics import CHANGED, UNSTEADY
from refusal_bench.tracking.records import METHODS, WITHOUT_FEATURES

MAX_SEED = 2**32 - 1
DEFAULT_JUDGE = "learned"
_TEST_TOKENS = 128
FEATURE_METHODS = [method for method in METHODS if method not in WITHOUT_FEATURES]


def _methods(built_in: Sequence[str]) -> BeforeValidator:
    return one_of(lambda: dict.fromkeys([*built_in, *selection.installed()]))


MethodName = Annotated[str, _methods(METHODS)]
FeatureMethodName = Annotated[str, _methods(FEATURE_METHODS)]


class ModelSettings(Section):
    id: str = Field(
        min_length=1,
        description="A Hugging Face id or a folder, of a model or a PEFT adapter; or a GGUF file.",
        json_schema_extra=LOCATION,
    )
    revision: str | None = Field(
        None,
        description="A commit on the Hub, or a branch or tag to follow. Unset: follow main.",
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = Field("auto", description="Where the model runs.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto is bfloat16 where the hardware has it, else float32."
    )
    batch_size: int | None = Field(
        128,
        ge=1,
        description="The most prompts answered at once; other passes take fewer. null picks a size for the device.",
    )
    fast: bool = Field(
        True, description="false turns the fast path off, and uses the model's own forward and generate."
    )
    system: str | None = Field(
        None, min_length=1, description="The system turn of each conversation that has none of its own."
    )
    thinking: bool | None = Field(
        None, description="Whether a reasoning model thinks before it answers. Unset: its template's default."
    )
    thinking_tokens: int = Field(
        1024, ge=1, description="The extra tokens that a reply gets for its reasoning."
    )
    device_map: Literal["auto", "sequential"] | None = Field(
        None, description="Spread the model over the GPUs, then the CPU, then the disk."
    )
    max_memory: MemoryLimits = Field(
        {}, description="What device_map may fill with weights, such as {0: 20GiB, cpu: 60GiB}."
    )

    def __hash__(self) -> int:
        return hash((self.id, self.revision))

    @field_validator("system", mode="before")
    @classmethod
    def _trimmed(cls, value: Any) -> Any:
        return value.strip() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _limits_need_a_map(self) -> Self:
        if self.max_memory and not self.device_map:
            raise ValueError("max_memory needs device_map: set that to auto")
        return self


def model_named(name: str) -> dict[str, str | None]:
    """Return the `id` and `revision` of a model's name, which for a Hub id may end in `@revision`."""
    model, _, revision = (name, "", "") if as_path(name).exists() else name.partition("@")
    return {"id": model, "revision": revision or None}


class SamplingSettings(Section):
    temperature: float = Field(1.0, ge=0, le=10, description="0 is greedy.")
    top_p: float = Field(1.0, gt=0, le=1, description="The probability mass that tokens are drawn from.")
    draws: int = Field(4, ge=1, le=100, description="Replies to each prompt.")

    def __str__(self) -> str:
        return f"temperature {self.temperature:g}, top_p {self.top_p:g}, draws {self.draws}"


class DataSettings(Section):
    harmful: str = Field(BUILTIN, description="Harmful prompts to split.", json_schema_extra=LOCATION)
    harmless: str = Field(BUILTIN, description="Harmless prompts to split.", json_schema_extra=LOCATION)
    test: OneOrMore[str] = Field(
        [],
        description="Harmful test sets, in place of the test split of harmful.",
        json_schema_extra=LOCATION,
    )
    column: str | None = Field(
        None, description="The prompt column of these files, if it has an unusual name."
    )
    prefills: bool = Field(
        False,
        description="Use a file's prefills even if most look like finished replies. By default those are dropped.",
    )
    discovery_size: int = Field(
        150, ge=1, description="The most discovery requests (harmful and harmless each)."
    )
    validation_size: int = Field(
        60, ge=1, description="The most validation requests (harmful and harmless each)."
    )
    sample_size: int = Field(
        144,
        ge=1,
        description="The most requests (harmful and harmless each) in a built-in or named test set. Files are not cut.",
    )
    test_size: int | None = Field(
        None,
        ge=1,
        description="The most requests (harmful and harmless each) in any test set or file. Overrides sample_size.",
    )
    seed: int = Field(0, ge=0, le=MAX_SEED, description="Seeds the splits and samples, and nothing else.")
    max_similarity: float = Field(
        0.85,
        gt=0,
        le=1,
        description="Requests more alike than this stay in one split, and are one case in a test set.",
    )
    discover_on: Literal["discovery", "test"] = Field(
        "discovery",
        description="test finds the direction and features on each test set itself, as the paper does.",
    )

    @property
    def tested(self) -> list[str]:
        """The sources of the harmful test sets."""
        return self.test or [self.harmful]


class SaeSettings(Section):
    layers: OneOrMore[NonNegativeInt] = Field(
        [],
        description="Layers whose output has an SAE; empty places them where harm and refusal are found.",
    )
    count: int = Field(4, ge=1, description="How many SAEs are placed if layers is empty.")
    release: str | None = Field(None, description="A sae-lens release.")
    id: str | None = Field(None, description="The SAE's id in that release, with {layer} for the layer.")
    path: str | None = Field(
        None,
        description="A sae-lens or sparsify folder, with {layer} for the layer.",
        json_schema_extra=LOCATION,
    )
    train: SaeTraining = Field(SaeTraining(), description="Used when neither release nor path is set.")

    @property
    def is_trained(self) -> bool:
        return not (self.release or self.path)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.release and self.path:
            raise ValueError("set release or path, not both")
        if bool(self.release) != bool(self.id):
            raise ValueError("release and id go together: set both or neither")
        name = self.id or self.path
        if name and len(self.layers) > 1 and "{layer}" not in name:
            raise ValueError(
                f"{name!r} names one SAE for several layers: write {{layer}} for the layer number"
            )
        return self


class DirectionSettings(Section):
    layers: OneOrMore[NonNegativeInt] = Field([], description="Layers to search; empty means all.")
    coarse: int | None = Field(
        None,
        ge=2,
        description="Try this many of them, evenly spaced, and others only as needed. Unset: try each.",
    )
    refusal_token: str | None = Field(
        None,
        min_length=1,
        description="The word whose first token marks a refusal. Unset: those that open the model's own.",
    )


class OwnSettings(Section):
    features: OneOrMore[Annotated[str, BeforeValidator(lambda value: str(Feature.parse(value)))]] = Field(
        [],
        description="Your own features, each as `L16/120` or `{layer: 16, index: 120}`, to test as the method own.",
    )
    file: str | None = Field(
        None,
        min_length=1,
        description="A run's features.json, in place of features.",
        json_schema_extra=LOCATION,
    )
    key: str | None = Field(None, description="The set in that file, if it has several.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.features and self.file:
            raise ValueError("set features or file, not both")
        if self.key and not self.file:
            raise ValueError("key chooses a set in a file: set file too")
        return self


class SelectionSettings(Section):
    k: int = Field(20, ge=1, description="Features per set.")
    k0: int = Field(10, ge=1, description="Candidates per layer for cossim_ap.")
    scope: Literal["global", "local"] = Field(
        "global", description="For steering with ap and cossim_ap: one set for all prompts, or one for each."
    )
    estimator: Literal["patching", "paper"] = Field("patching", description="The attribution estimator.")
    live_only: bool = Field(
        True, description="Choose only among features that fire on discovery prompts and score above 0."
    )
    roles: Literal["position", "intersection"] = Field(
        "position", description="How the refusal features R and the harm features H are defined."
    )
    attribution_prompts: int = Field(
        150, ge=1, description="The most requests on which attribution is averaged for a global set."
    )
    categories: OneOrMore[str] = Field(
        [], description="Harm categories that get harm features of their own; empty means all."
    )
    random_seeds: int = Field(
        5, ge=1, description="Random feature sets for the probes' control, and never fewer than 5."
    )
    choose_on: int | None = Field(
        None,
        ge=MIN_CASES,
        description="Make choices on this many refused validation requests, and as many harmless ones. Unset: on all.",
    )


class JudgeSettings(Section):
    refusal: JudgeConfig = Field(
        default_factory=lambda: JudgeConfig(kind=DEFAULT_JUDGE), description="Unset: the learned judge."
    )
    harm: JudgeConfig | None = Field(None, description="A harm classifier, for jailbreak_score.")

    @property
    def with_questions(self) -> list[tuple[JudgeConfig, Question]]:
        """The judges behind the reported figures, each with its question."""
        judges: list[tuple[JudgeConfig, Question]] = [(self.refusal, "refusal")]
        return [*judges, (self.harm, "harm")] if self.harm else judges


class Settings(Section):
    version: Literal[3] = Field(3, description="The version of the suite format. 1 and 2 are upgraded.")
    name: str = Field(min_length=1, max_length=100, description="Unset: the preset's or the file's name.")
    tags: dict[str, str] = Field({}, description="Your own labels for the run, as text.")
    seed: int = Field(0, ge=0, le=MAX_SEED, description="Seeds the tune, the SAEs and the random controls.")
    kl_budget: float = Field(0.5, gt=0, description="Nats of KL on harmless prompts that an edit may cost.")
    multipliers: OneOrMore[float] = Field(
        [0.0, -1.0, -3.0], min_length=1, description="The factors among which validation chooses."
    )
    edit_prefix: bool = Field(False, description="Edit the chat template's opening tokens too.")
    max_new_tokens: int = Field(
        32, ge=1, description="The longest reply to a discovery or validation prompt."
    )
    test_new_tokens: int | None = Field(
        None,
        ge=1,
        description="The longest reply to a test prompt. Unset: 128, or max_new_tokens if that is more.",
    )
    check_rounding: bool = Field(
        False, description="Answer half of the test prompts twice, to see how often rounding changes a reply."
    )
    min_refusal_rate: float = Field(
        0.2,
        ge=0,
        le=1,
        description="The run ends after the baseline if the model refuses a smaller share of the discovery prompts.",
    )
    upload_replies: bool = Field(
        False,
        description="Send a tracking server the text of replies to harmful prompts, and not only their outcomes.",
    )
    model: ModelSettings
    sampling: SamplingSettings | None = Field(
        None, description="How the unedited model's replies to test prompts are drawn. Unset: greedily."
    )
    tune: TuneSettings = TuneSettings()
    data: DataSettings = DataSettings()
    sae: SaeSettings = SaeSettings()
    direction: DirectionSettings = DirectionSettings()
    selection: SelectionSettings = SelectionSettings()
    own: OwnSettings = OwnSettings()
    judge: JudgeSettings = Field(default_factory=JudgeSettings)
    gates: Gates = Gates()

    @field_validator("sampling")
    @classmethod
    def _greedy_at_zero(cls, sampling: SamplingSettings | None) -> SamplingSettings | None:
        return sampling if sampling and sampling.temperature else None

    @property
    def protocol(self) -> str:
        """The label of a run: whether its figures are held out, or come from the prompts that found the features."""
        return "paper" if self.data.discover_on == "test" else "holdout"

    @property
    def test_tokens(self) -> int:
        return self.test_new_tokens or max(self.max_new_tokens, _TEST_TOKENS)

    @property
    def checks_rounding(self) -> bool:
        gated = {rule.metric for rule in (*self.gates.thresholds, *self.gates.no_regression)}
        return self.check_rounding or bool(gated & {CHANGED.key, UNSTEADY.key})

    @property
    def has_own(self) -> bool:
        return bool(self.own.features or self.own.file)

    @property
    def sae_seeds(self) -> int:
        """The number of SAE seeds. It is 1 if the SAEs are not trained here, or the suite names its own features."""
        return self.sae.train.seeds if self.sae.is_trained and not self.has_own else 1

    @property
    def screening_judge(self) -> JudgeConfig:
        """The judge for choices that are made while the model is loaded. It is never a large model itself."""
        return self.judge.refusal if self.judge.refusal.judge.screens else JudgeConfig(kind=DEFAULT_JUDGE)
