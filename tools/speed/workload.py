"""What the sides of the benchmark are given."""

from dataclasses import dataclass, replace
from pathlib import Path

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.features import Feature

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUDITED = "ibm-granite/granite-4.0-350m"
FACTOR = -3.0
SIDES = {
    "steered": "tools.speed.ours.steered",
    "generate": "tools.speed.baselines.generate",
    "sae_lens": "tools.speed.baselines.sae_lens",
    "recipe": "tools.speed.baselines.recipe",
    "attributed": "tools.speed.ours.attributed",
    "attribution_recipe": "tools.speed.baselines.attribution_recipe",
}
STUDY = {"study": "tools.speed.study.ours", "study_generate": "tools.speed.study.generate"}


@dataclass(frozen=True)
class Sizes:
    prompts: int = 64
    new_tokens: int = 32
    attribution_prompts: int = 16
    d_sae: int = 16384
    l0: int = 50
    features: int = 20
    edited_layers: range = range(16, 23)
    study_requests: int = 16


@dataclass(frozen=True)
class Workload:
    """A model, prompts, random SAEs and features to edit."""

    model: Path
    saes: dict[int, Path]
    sizes: Sizes
    prompts: list[str]
    features: tuple[Feature, ...]
    vector: list[float]
    refusal_token: int
    device: str
    dtype: str = "float32"

    @property
    def hardware(self):
        return Hardware(self.device, self.dtype)

    def first(self, count):
        return replace(self, prompts=self.prompts[:count])
