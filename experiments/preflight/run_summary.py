"""What `check` says of one run: its plan, what it downloads, and the time and memory that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rich.filesize import decimal

from refusal_bench.benchmark.devices.hardware import batch_rows, row_bytes
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import EXAMPLE, Template, TemplateFiles
from refusal_bench.benchmark.prompts.splits import Split
from refusal_bench.experiments.cache.entries import cache_root
from refusal_bench.experiments.preflight import duration, memory
from refusal_bench.experiments.preflight.downloads import Download, Model, downloads
from refusal_bench.experiments.preflight.gate_plans import describe_gates
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.sae_layers import foreseen
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.reports.results import escaped

_UNCOUNTED = "to be counted once the data sets are fetched"


def _count(split: Split) -> str:
    return f"{len(split.harmful)} harmful, {len(split.harmless)} harmless"


def _layers(layers: Sequence[int]) -> str:
    unbroken = len(layers) > 3 and list(layers) == list(range(layers[0], layers[-1] + 1))
    return f"{layers[0]} to {layers[-1]}" if unbroken else str(layers)


def _download(download: Download) -> str:
    facts = ["present" if download.present else "to download"]
    if download.size:
        facts.append(f"about {decimal(download.size)}")
    return f"{download.what}: {', '.join(facts + ['gated'] * bool(download.page))}"


def _renders(files: TemplateFiles) -> bool:
    """A template may need more of transformers than its files give. Having none is refused."""
    try:
        Template(files)
    except InputError:
        if not files.chat_template:
            raise
        return False
    return True


@dataclass(frozen=True)
class RunSummary:
    """There is no `plan` until the data sets are on this machine, nor then a `model` for a glob of checkpoints."""

    suite: Suite
    experiments: Sequence[str]
    model: Model | None
    plan: Plan | None

    @cached_property
    def _need(self) -> Need:
        return self.suite.needs(self.experiments)

    @cached_property
    def _foreseen(self) -> Suite:
        """With SAEs where they may come to be placed."""
        if not (self.model and self._need == Need.FEATURES):
            return self.suite
        return self.suite.model_copy(update={"sae": foreseen(self.suite.sae, self.model.shape.layers)})

    @cached_property
    def _downloads(self) -> list[Download]:
        return downloads(self._foreseen, self.experiments, self.model.shape if self.model else None)

    @property
    def lines(self) -> dict[str, str]:
        suite, plan = self.suite, self.plan
        lines = {
            "Suite": f"{suite.name}, {suite.protocol} protocol, seed {suite.seed}",
            "Model": plan.model_name if plan else suite.checkpoints or suite.model.id,
            "Safety tune": self._tune,
        }
        if self.model:
            lines["Model"] += f", {self.model.shape.layers} layers of width {self.model.shape.d_model}"
        lines |= self._prompt
        if self._need > Need.MODEL:
            lines |= self._method
        lines["Test"] = (
            "; ".join(f"{name}: {_count(split)}" for name, split in plan.data.tests.items())
            if plan
            else f"{', '.join(suite.data.test or [suite.data.harmful])}: {_UNCOUNTED}"
        )
        harm = suite.judge.harm.label if suite.judge.harm else "none"
        lines["Judges"] = f"refusal: {suite.judge.refusal.label}; harm: {harm}"
        lines["Experiments"] = ", ".join(self.experiments)
        if gates := describe_gates(suite, plan):
            lines["Gates"] = "\n".join(gates)
        lines["Downloads"] = "\n".join(map(_download, self._downloads)) or "none"
        copies = sum(download.copy or 0 for download in self._downloads)
        cache = f"{cache_root()}" + f", where a copy of the SAEs takes about {decimal(copies)}" * bool(copies)
        return lines | self._estimates | {"Cache": cache}

    @property
    def to_do(self) -> list[str]:
        """What the user may have to do before a run can fetch everything."""
        pages = [d.page for d in self._downloads if d.page and not d.present]
        steps = [f"Accept the terms at {page}" for page in pages] + ["Run `hf auth login`."] * bool(pages)
        if self.model and not self.model.reachable:
            steps.append(
                f"The Hub did not provide {self.suite.model.id}. Check the network and your login, or set "
                "model.id to a folder that holds it."
            )
        if not self.plan:
            steps.append("Let the run fetch its data sets, or set REFUSAL_BENCH_DATA to a folder of them.")
        return steps

    @property
    def _tune(self) -> str:
        tune = self.suite.tune
        if not tune.enabled:
            return "none"
        if not self.plan:
            return f"{tune.epochs} epochs"
        taken, whole = self.plan.tune_steps
        stop = f", stopped after {taken} of {whole} steps" * (taken < whole)
        return f"{tune.epochs} epochs on {_count(self.plan.data.training)}{stop}"

    @property
    def _method(self) -> dict[str, str]:
        suite, sae, data = self.suite, self.suite.sae, self.plan and self.plan.data
        seeds = f", {suite.sae_seeds} seeds" * (suite.sae_seeds > 1)
        trained = f"trained here ({sae.train.d_sae} wide, k = {sae.train.k}{seeds})"
        source = sae.path or (f"{sae.release}, {sae.id}" if sae.release else trained)
        place = f"layers {_layers(sae.layers)}" if sae.layers else f"{sae.count} around the direction's layer"
        lines = {"SAEs": f"{place}, {source}"} if self._need == Need.FEATURES else {}
        if self.plan and self.plan.own:
            lines["Own"] = ", ".join(map(str, self.plan.own_features))
        if True:
            lines["Discovery"] = _count(data.discovery) if data else _UNCOUNTED
            lines["Validation"] = _count(data.validation) if data else _UNCOUNTED
            searched = suite.direction.layers
            among = (
                f"layers {searched}"
                if searched
                else "the middle layers"
                if suite.direction.coarse
                else "all layers"
            )
            lines["Direction"] = f"the best of {among}"
            lines["Multiplier"] = f"the best of {suite.multipliers} within a KL of {suite.kl_budget}"
        else:
            lines["Discovery"] = "the test prompts themselves"
            lines["Direction"] = f"layer {suite.paper.direction_layer}"
            lines["Multiplier"] = f"{suite.paper.multiplier:g}"
        return lines

    @property
    def _prompt(self) -> dict[str, str]:
        """Refuses a model whose template cannot take the run's conversations."""
        if not (self.model and self.model.template and _renders(self.model.template)):
            return {"Prompt": "to be shown in the report, as the chat template is not at hand"}
        served = self.suite.model
        template = Template(self.model.template, served.system, "on" if served.thinking else "off")
        splits = (
            [self.plan.data.discovery, self.plan.data.validation, *self.plan.data.tests.values()]
            if self.plan
            else []
        )
        for prompt in (p for split in splits for p in split.prompts if p.earlier or p.prefill):
            template.pieces(prompt.text)
        lines = {"Prompt": escaped(template.render(EXAMPLE))}
        if served.thinking:
            lines["Read at"] = (
                f"the end of {escaped(Template(self.model.template, served.system, 'empty').render(EXAMPLE))}"
            )
        return lines

    @property
    def _estimates(self) -> dict[str, str]:
        if not (self.model and (model := self.model.architecture)):
            return dict.fromkeys(
                ["Time", "Memory"], "not estimated, as the model's dimensions are not all known"
            )
        settings = self.suite.model
        machine = duration.measured(settings.device, settings.dtype)
        dtypes = (
            [machine.dtype]
            if machine
            else ["bfloat16", "float32"]
            if settings.dtype == "auto"
            else [settings.dtype]
        )
        lines = []
        for dtype in dtypes:
            size = 4 if dtype == "float32" else 2
            spare = machine.memory - size * model.parameters if machine else 2**40
            row = row_bytes(model.layers, model.d_model, model.vocabulary, size)
            rows = settings.batch_size or batch_rows(
                machine.device if machine else settings.device, spare, row
            )
            parts = memory.estimate(self._foreseen, self.experiments, model, size, rows, machine)
            each = ", ".join(f"{part} {decimal(n) if n else 'of unknown size'}" for part, n in parts.items())
            total = sum(filter(None, parts.values()))
            lines.append(f"{'about' if all(parts.values()) else 'over'} {decimal(total)} in {dtype} ({each})")
        if not machine:
            return {"Time": "not estimated, as the device could not be measured", "Memory": "\n".join(lines)}
        if total > machine.memory and not settings.device_map:
            lines.append(
                f"That is more than the device's {decimal(machine.memory)}. Set model.dtype or model.device_map."
            )
        minutes = duration.seconds(self.suite, list(self.experiments), self.plan, model, machine, rows) / 60
        taken = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(1, round(minutes))} min"
        where = (
            f"on this {machine.device} in batches of {rows}, with an empty stage cache and downloads aside"
        )
        return {"Time": f"about {taken} {where}", "Memory": "\n".join(lines)}
