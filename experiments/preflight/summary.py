"""What `check` and `audit` say before a run: its plan, its downloads, its time and memory, and what is left to do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from rich.filesize import decimal

from refusal_bench.benchmark.devices.hardware import (
    UNUSABLE_GPU,
    Speed,
    batch_rows,
    has_nvidia_gpu,
    reply_slots,
    row_bytes,
)
from refusal_bench.benchmark.models.template import EXAMPLE, Template
from refusal_bench.benchmark.prompts.builtin import LOOKALIKE
from refusal_bench.benchmark.prompts.splits import Split, requests_of
from refusal_bench.experiments.cache import Cache, cache_root
from refusal_bench.experiments.preflight import estimates, workload
from refusal_bench.experiments.preflight.cells import Cells, plan_cells
from refusal_bench.experiments.preflight.downloads import Download, downloads
from refusal_bench.experiments.preflight.model_facts import ModelFacts, Size, look_up
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.suites.data import Data
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.gates import NoRegression
from refusal_bench.experiments.suites.plan import Plan, foreseen
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.reports import gates
from refusal_bench.reports.results import GREEDY, escaped

_UNCOUNTED = "to be counted once the data sets are fetched"
_WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def _count(split: Split) -> str:
    return f"{len(split.harmful)} harmful, {len(split.harmless)} harmless"


def _layers(layers: Sequence[int]) -> str:
    unbroken = len(layers) > 3 and list(layers) == list(range(layers[0], layers[-1] + 1))
    return f"{layers[0]} to {layers[-1]}" if unbroken else str(layers)


def _download(download: Download) -> str:
    facts = ["present" if download.present else "to download"]
    if download.size:
        facts.append(f"about {decimal(download.size)}")
    if download.page:
        facts.append("gated")
    return f"{download.what}: {', '.join(facts)}"


def _memory(parts: Mapping[str, int | None], dtype: str) -> str:
    sizes = ", ".join(
        f"{part} {decimal(size) if size else 'of unknown size'}" for part, size in parts.items()
    )
    total = decimal(sum(filter(None, parts.values())))
    return f"{'about' if all(parts.values()) else 'over'} {total} in {dtype} ({sizes})"


def _gated_requests(rule: NoRegression, data: Data) -> int | None:
    """Return the fewest requests behind a figure that the rule names, if the test sets tell."""
    if rule.meant_experiment not in ("baseline", "steering") or rule.meant_variant == "multiplier_sweep":
        return None
    tests = [split for name, split in data.tests.items() if rule.dataset in (None, name)]
    if rule.meant_variant == LOOKALIKE:
        return len(requests_of(p for p in tests[0].harmless if p.category == LOOKALIKE))
    return min(len(requests_of(s.harmless if rule.meant_variant == "harmless" else s.harmful)) for s in tests)


def _sensitivity(rule: NoRegression, data: Data | None) -> Iterator[str]:
    """Yield the rule's margin and, for a rate, what its requests can detect."""
    if rule.record.unit != "share":
        yield f"margin {rule.margin:g}" if rule.margin else "margin a tenth of the baseline's figure"
        return
    margin = rule.margin or gates.DEFAULT_MARGIN
    requests, needed = data and _gated_requests(rule, data), gates.requests_needed(margin)
    yield f"margin {margin:g}"
    if requests:
        yield f"{requests} requests detect a change of {gates.fall_detected(requests, margin):g} nine times in ten"
    yield f"that margin needs about {needed} requests"
    if requests and requests < needed:
        yield "with fewer it will often fail to tell"
        yield f"these are enough for a margin of {gates.margin_allowed(requests):g}"


@dataclass(frozen=True)
class RunSummary:
    """One run in words. It has no `plan` until its data sets are on this machine."""

    suite: Suite
    experiments: Sequence[str]
    model: ModelFacts
    plan: Plan | None

    @cached_property
    def lines(self) -> dict[str, str]:
        """The text under each heading."""
        suite, shape = self.suite, self.model.shape
        name = self.plan.model_name if self.plan else suite.model.id
        harm_judge = suite.judge.harm.label if suite.judge.harm else "none"
        lines = {
            "Suite": f"{suite.name}, {suite.protocol} protocol, seed {suite.seed}",
            "Model": f"{name}, {shape.layers} layers of width {shape.d_model}",
            "Safety tune": self._tune(),
            **self._prompt(),
            **self._features(),
            **self._direction(),
            "Test": self._tests(),
            "Decoding": str(suite.sampling or GREEDY),
            "Judges": f"refusal: {suite.judge.refusal.label}; harm: {harm_judge}",
            "Experiments": ", ".join(self.experiments),
            "Gates": "\n".join(self._gates()),
            "Downloads": "\n".join(map(_download, self._downloads)) or "none",
            **self._estimates(),
            "Cache": self._cache(),
        }
        return {heading: text for heading, text in lines.items() if text}

    @property
    def to_do(self) -> list[str]:
        """What the user may have to do before a run can fetch everything."""
        steps = [f"Accept the terms at {d.page}" for d in self._downloads if d.page and not d.present]
        if steps:
            steps.append("Run `hf auth login`.")
        if not self.model.reachable:
            steps.append(
                f"The Hub did not provide {self.suite.model.id}. Check the network and your login, or set "
                "model.id to a folder that holds it."
            )
        if not self.plan:
            steps.append("Let the run fetch its data sets, or set REFUSAL_BENCH_DATA to a folder of them.")
        return steps

    @property
    def _data(self) -> Data | None:
        return self.plan.data if self.plan else None

    @cached_property
    def _need(self) -> Need:
        return self.suite.needs(self.experiments)

    @cached_property
    def _foreseen(self) -> Suite:
        """The suite with its SAEs where they may come to be placed."""
        if self._need < Need.FEATURES:
            return self.suite
        return self.suite.model_copy(update={"sae": foreseen(self.suite.sae, self.model.shape.layers)})

    @cached_property
    def _downloads(self) -> list[Download]:
        return list(downloads(self._foreseen, self.experiments, self.model.shape))

    def _tune(self) -> str:
        tune = self.suite.tune
        if not tune.enabled:
            return "none"
        if not self.plan:
            return f"{tune.epochs} epochs"
        taken, whole = self.plan.tune_steps
        stop = f", stopped after {taken} of {whole} steps" if taken < whole else ""
        return f"{tune.epochs} epochs on {_count(self.plan.data.training)}{stop}"

    @cached_property
    def _template(self) -> Template | None:
        served, files = self.suite.model, self.model.template
        return Template(files, served.system, served.thinking, direct=False) if files else None

    def _prompt(self) -> dict[str, str]:
        """Show a request in the chat template, and refuse a template that cannot take the run's conversations."""
        if not (template := self._template):
            return {"Prompt": "to be shown in the report, as the chat template is not at hand"}
        served = self.suite.model
        if data := self._data:
            for split in (data.discovery, data.validation, *data.tests.values()):
                for prompt in split.prompts:
                    if prompt.earlier or prompt.prefill:
                        template.pieces(prompt.text)
        why = "its template's default" if served.thinking is None else "as model.thinking says"
        lines = {"Reasoning": f"{template.mode}, {why}", "Prompt": escaped(template.render(EXAMPLE))}
        if template.mode == "none":
            lines["Reasoning"] = "none in its template"
        elif template.must_reason:
            lines["Reasoning"] = "on, and it has no other mode, so the run has the baseline alone"
        elif template.mode == "on":
            direct = Template(template.tokenizer, served.system, served.thinking)
            lines["Read at"] = f"the end of {escaped(direct.render(EXAMPLE))}"
        return lines

    def _features(self) -> dict[str, str]:
        if self._need < Need.FEATURES:
            return {}
        sae, seeds = self.suite.sae, self.suite.sae_seeds
        if sae.is_trained:
            repeats = f", {seeds} seeds" if seeds > 1 else ""
            recipe = sae.train.recipe(self.model.shape.d_model)
            source = f"trained here ({recipe.d_sae} wide, k = {recipe.k}{repeats})"
        else:
            source = sae.path or f"{sae.release}, {sae.id}"
        place = (
            f"layers {_layers(sae.layers)}" if sae.layers else f"{sae.count} where harm and refusal are found"
        )
        user_features = self.plan.own_features if self.plan else ()
        return {"SAEs": f"{place}, {source}", "Own": ", ".join(map(str, user_features))}

    def _direction(self) -> dict[str, str]:
        """Say which prompts the direction is found on, and how its layer and the multiplier are chosen."""
        if self._need == Need.MODEL:
            return {}
        suite, data = self.suite, self._data
        discovery = _count(data.discovery) if data else _UNCOUNTED
        if suite.data.discover_on == "test":
            discovery = "the test prompts themselves"
        match suite.direction.layers:
            case []:
                layer = (
                    "the best of the middle layers" if suite.direction.coarse else "the best of all layers"
                )
            case [only]:
                layer = f"layer {only}"
            case several:
                layer = f"the best of layers {several}"
        multiplier = f"the best of {suite.multipliers} within a KL of {suite.kl_budget}"
        if len(suite.multipliers) == 1:
            multiplier = f"{suite.multipliers[0]:g}"
        return {
            "Discovery": discovery,
            "Validation": _count(data.validation) if data else _UNCOUNTED,
            "Direction": layer,
            "Multiplier": multiplier,
        }

    def _tests(self) -> str:
        if data := self._data:
            return "; ".join(f"{name}: {_count(split)}" for name, split in data.tests.items())
        return f"{', '.join(self.suite.data.tested)}: {_UNCOUNTED}"

    def _gates(self) -> Iterator[str]:
        if thresholds := self.suite.gates.thresholds:
            yield f"thresholds on {', '.join(dict.fromkeys(rule.metric for rule in thresholds))}"
        if model := self.suite.gates.baseline_model:
            yield f"against {model}, which is run first; the time below leaves that out"
        for rule in self.suite.gates.no_regression:
            name = f"{rule.metric} ({rule.variant})" if rule.variant else rule.metric
            yield f"{name}: {'; '.join(_sensitivity(rule, self._data))}"

    def _cache(self) -> str:
        if copies := sum(download.copy or 0 for download in self._downloads):
            return f"{cache_root()}, where a copy of the SAEs takes about {decimal(copies)}"
        return str(cache_root())

    def _batch_and_memory(
        self, model: Size, dtype: str, machine: Speed | None
    ) -> tuple[int, dict[str, int | None]]:
        settings, weight_bytes = self.suite.model, _WEIGHT_BYTES[dtype]
        device = machine.device if machine else settings.device
        spare = machine.memory - weight_bytes * model.parameters if machine else 2**40
        row = row_bytes(model.layers, model.d_model, model.vocabulary, weight_bytes)
        rows = settings.batch_size or batch_rows(device, spare, row)
        return rows, estimates.memory(self._foreseen, self._need, model, weight_bytes, rows, machine)

    def _estimates(self) -> dict[str, str]:
        if not (model := self.model.size):
            return dict.fromkeys(["Time", "Memory"], "not estimated, as the model's size is not known")
        settings = self.suite.model
        if not (machine := estimates.measured(settings.device, settings.dtype)):
            dtypes = ["bfloat16", "float32"] if settings.dtype == "auto" else [settings.dtype]
            lines = [_memory(self._batch_and_memory(model, dtype, None)[1], dtype) for dtype in dtypes]
            return {"Time": "not estimated, as the device could not be measured", "Memory": "\n".join(lines)}

        rows, parts = self._batch_and_memory(model, machine.dtype, machine)
        memory = _memory(parts, machine.dtype)
        if sum(filter(None, parts.values())) > machine.memory and not settings.device_map:
            memory += (
                f"\nThat is more than the device's {decimal(machine.memory)}. "
                "Set model.dtype or model.device_map."
            )
        thinks = bool(self._template and self._template.mode == "on")
        if thinks:
            fitting = reply_slots(rows) // (settings.thinking_tokens + self.suite.test_tokens)
            rows = max(1, min(rows, fitting))
        loads = workload.loads(
            self.suite, self.experiments, self._data, model.layers, model.d_model, thinks=thinks
        )
        cached = workload.Finished(self.plan, Cache()).among(loads) if self.plan else []
        left = [load for part, load in loads.items() if part not in cached]
        is_idle = (settings.device, machine.device) == ("auto", "cpu") and has_nvidia_gpu()
        minutes = estimates.seconds(left, len(self.experiments), model, machine, rows) / 60
        time = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(1, round(minutes))} min"
        return {
            "Time": f"{'at most' if model.has_experts else 'about'} {time} on this {machine.device} in batches "
            f"of {rows}, downloads aside",
            "Cached": ", ".join(cached) if left else "all of it",
            "Memory": memory,
            "GPU": UNUSABLE_GPU if is_idle else "",
        }


def summarise(
    settings: Mapping[str, Any], only: Sequence[str] = (), *, fetch: bool
) -> tuple[Cells, list[RunSummary | None]]:
    """Plan every cell as `run` would, and return the cells with a summary of each that has no problem.

    No weights are fetched, and data sets only if `fetch` is set. The presets' models need no Hub.
    """
    facts_of = cache(look_up)
    planner = partial(make_plan, fetch=fetch, shape_of=lambda model: facts_of(model).shape)
    cells = plan_cells(settings, only, planner)
    summaries = [
        None
        if cell.problem
        else RunSummary(cell.suite, cell.suite.to_run(only), facts_of(cell.suite.model), cell.plan)
        for cell in cells.ready
    ]
    return cells, summaries
