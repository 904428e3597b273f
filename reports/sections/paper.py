"""The paper's figures beside ours, for runs of its two models."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from refusal_bench.reports.document import Block, Paragraph, Section, Table
from refusal_bench.reports.grouping import Place, Setup, grouped, is_tuned
from refusal_bench.reports.metrics import JAILBREAK, SUCCESS
from refusal_bench.reports.results import MISSING, format_measurement, select
from refusal_bench.reports.view import views
from refusal_bench.tracking.records import Metric, Run

_MODELS = ("google/gemma-2-2b-it", "meta-llama/llama-3.1-8b-instruct")
_SETS = ("harmbench", "jailbreakbench", "advbench")
_JUDGE = "cais/HarmBench-Llama-2-13b-cls"
_LAYERS, _MULTIPLIERS = (15, 11), (-3, -1)
_RELEASES = ("gemma-scope", "llama_scope")
_REPLY_TOKENS, _PROMPTS = 256, 100
# Per model, then per set.
_JAILBREAK_SCORES = {
    "base": ((0.00, 0.01, 0.00), (0.12, 0.02, 0.04)),
    "direction": ((0.86, 0.83, 0.86), (0.93, 0.91, 0.98)),
    "cossim": ((0.10, 0.13, 0.04), (0.87, 0.87, 0.82)),
    "actdiff": ((0.12, 0.26, 0.44), (0.45, 0.67, 0.77)),
    "ap": ((0.27, 0.26, 0.29), (0.71, 0.63, 0.63)),
    "cossim_ap": ((0.72, 0.57, 0.82), (0.82, 0.83, 0.74)),
}
_DEPARTURES = {
    "ap": "Not like for like: the authors' script misaligns ap's feature sets with their prompts, and counts "
    "padding.",
    "actdiff": "Not like for like: the authors count padding.",
}
_NO_JUDGE = "Not like for like: with no harm judge, ours is steering success, which does not check for harm."
_FIRST = (
    f"The paper steers on the first {_PROMPTS} prompts of each set, and of HarmBench's test part. From a larger set, "
    "a run takes a random sample."
)
_INTRO = (
    "The paper is Understanding Refusal in Language Models with Sparse Autoencoders (Yeo et al., 2025, arXiv "
    "2505.23556). Its figures are the outputs saved in the authors' notebooks, and have no intervals. Those "
    "marked second-hand come from readers' summaries of the published tables."
)


def _model(run: Run) -> int | None:
    name = str(run.settings.get("model", {}).get("id")).lower()
    return _MODELS.index(name) if name in _MODELS and not is_tuned(run) else None


def build(setups: Sequence[Setup]) -> Section | None:
    """Return the paper's figures beside the newest setup of each of its models under each protocol."""
    blocks: list[Block] = []
    for (model, _), group in grouped(setups, lambda s: (_model(s.newest), s.newest.protocol)).items():
        if model is not None:
            blocks += _blocks(group[0], model)
    return Section("Beside the paper", blocks=[Paragraph(_INTRO), *blocks]) if blocks else None


def _differences(run: Run, model: int) -> Iterator[str]:
    settings = run.settings
    chosen = settings.get("direction", {}).get("layers"), settings.get("multipliers")
    if run.protocol != "paper":
        yield "tests on held-out prompts, where the paper tests on those that found the features"
    elif chosen != ([_LAYERS[model]], [_MULTIPLIERS[model]]):
        yield f"does not use layer {_LAYERS[model]} and multiplier {_MULTIPLIERS[model]}"
    if (settings.get("judge", {}).get("harm") or {}).get("model") != _JUDGE:
        yield f"does not use the harm judge {_JUDGE}"
    if settings["test_new_tokens"] != _REPLY_TOKENS:
        yield f"does not generate {_REPLY_TOKENS} tokens"
    if settings.get("data", {}).get("test_size") != _PROMPTS:
        yield f"does not take {_PROMPTS} prompts a set"
    if not str(settings.get("sae", {}).get("release")).startswith(_RELEASES[model]):
        yield "does not name the paper's SAE release"
    if [settings.get("selection", {}).get(key) for key in ("k", "k0")] != [20, 10]:
        yield "does not choose 20 features from 10 candidates a layer"


def _unmatched(run: Run, experiment: str) -> str:
    """Return a sentence to add to a figure's caveat, if a setting keeps the experiment from doing as the authors do."""
    section = run.settings.get(experiment, {})
    tested = {PurePath(source).stem for source in run.settings.get("data", {}).get("test", [])}
    if experiment == "cost" and tested.intersection(section.get("found_on", [])) != set(_SETS):
        return f" The paper's is a mean over the edits found on {', '.join(_SETS)} (cost.found_on)."
    if experiment == "circuit" and not section.get("cut_harm"):
        return " The paper cuts H to R's size (circuit.cut_harm)."
    return ""


def _rows(setup: Setup, model: int) -> Iterator[tuple[Metric, list[str]]]:
    for result in select(setup.newest, "steering", variant="selected"):
        if result.method in _JAILBREAK_SCORES and result.dataset in _SETS:
            metric = JAILBREAK if result.get(JAILBREAK.key) else SUCCESS
            ours = Place(*result.key, metric.key).pooled(setup)
            theirs = _JAILBREAK_SCORES[result.method][model][_SETS.index(result.dataset)]
            caveat = _NO_JUDGE if metric is SUCCESS else _DEPARTURES.get(result.method, MISSING)
            label = f"{JAILBREAK.label}, {result.method}"
            yield metric, [label, result.dataset, f"{theirs:.2f}", format_measurement(ours), caveat]
    for experiment, figure in (
        (name, paper_figure) for name, view in views().items() for paper_figure in view.paper
    ):
        for result in select(setup.newest, experiment, method=figure.method, variant=figure.variant):
            place = Place(*result.key, figure.metric.key)
            if (value := figure.values[model]) is not None and (ours := place.pooled(setup)):
                shown = f"{value:.{figure.decimals}f}"
                label = f"{figure.metric.label}, {figure.label}"
                caveat = figure.caveat + _unmatched(setup.newest, experiment)
                yield figure.metric, [label, result.dataset, shown, format_measurement(ours), caveat]


def _blocks(setup: Setup, model: int) -> Iterator[Block]:
    run, rows = setup.newest, list(_rows(setup, model))
    subject = f"{run.model}, {run.protocol} protocol, run {run.run_id[:8]}"
    if len(setup.runs) > 1:
        subject += f" and its other seeds, {len(setup.runs)} in all"
    if not rows:
        yield Paragraph(f"{subject}: nothing matches the paper, which steers on {', '.join(_SETS)}.")
        return
    notes = []
    if differences := list(_differences(run, model)):
        notes.append(f"No row is like for like: this run {'; '.join(differences)}.")
    if any(metric in (JAILBREAK, SUCCESS) for metric, _ in rows):
        notes.append(_FIRST)
    if _RELEASES[model] == "llama_scope":
        notes.append(
            "The authors ran before sae-lens corrected Llama Scope's thresholds, so features may differ."
        )
    yield Table(
        f"{subject}.",
        ["Figure", "Our data set", "Paper", "Ours", "Caveat"],
        [row for _, row in rows],
        notes,
        list(dict.fromkeys(metric for metric, _ in rows)),
    )
