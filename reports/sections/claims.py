"""Each claim's verdict, with the figures behind it and beside it."""

from collections.abc import Iterator, Sequence

from refusal_bench.reports import claims
from refusal_bench.reports.claims import CLAIMS, EFFECT, EXPERIMENT, Verdict
from refusal_bench.reports.document import Block, Chart, Group, Paragraph, Section, Table
from refusal_bench.reports.metrics import KL_REPLY
from refusal_bench.reports.plots import line_chart
from refusal_bench.reports.results import format_measurement, format_param, select, sweep
from refusal_bench.reports.view import metric_of
from refusal_bench.tracking.records import Metric, Result, Run

_INTRO = (
    "Each claim has one effect, a control, a positive control and a threshold of about half the paper's effect. "
    "R is the refusal features, H the harm features, and the tail is the chat template's tokens after the "
    "request."
)
_NOT_CHOICES = {"looks", "planned_looks", "widened_by", "sae_seeds", "by_seed", "seed_spread", "remark"}


def build(run: Run) -> Section | None:
    if not (verdicts := claims.tested(run)):
        return None
    groups = [Group(f"Behind the verdict on {v.claim}", list(_blocks(run, v.claim))) for v in verdicts]
    return Section("The paper's claims", list(map(_finding, verdicts)), [Paragraph(_INTRO), *groups])


def _finding(verdict: Verdict) -> str:
    statement, metric, threshold = CLAIMS[verdict.claim]
    text = f"{statement}: {verdict.answer}."
    if verdict.figure and verdict.figure.value is not None and verdict.deciding in (None, verdict.figure):
        text += f" {metric.label}: {format_measurement(verdict.figure)}, for a threshold of {threshold:.2f}."
    return f"{text} {verdict.reason}".strip()


def _design_notes(effect: Result) -> Iterator[str]:
    params = effect.params
    if chosen := [f"{key} {format_param(value)}" for key, value in params.items() if key not in _NOT_CHOICES]:
        yield f"Settled before the test: {'; '.join(chosen)}."
    if params.get("planned_looks", 1) > 1:
        yield (
            f"It took {params['looks']} of {params['planned_looks']} planned looks, for which the margins of the "
            f"effect and its parts are {params['widened_by']:.2f} times the usual."
        )
    if "seed_spread" in params and params["sae_seeds"] > 1:
        yield f"Each request was tested under one of {params['sae_seeds']} SAE seeds."
    by_seed = params.get("by_seed", {}).get(CLAIMS[effect.method].metric.key, ())
    if len(by_seed) > 1:
        yield f"The effect under each SAE seed: {format_param(by_seed)}."


def _gain_for_damage(results: Sequence[Result], gain: Metric) -> Iterator[Chart]:
    series = {}
    for result in results:
        gains, damages = sweep(result, gain), sweep(result, KL_REPLY)
        by_damage = {kl.value: gains[step] for step, kl in damages.items() if kl.value and step in gains}
        if by_damage:
            series[result.variant] = dict(sorted(by_damage.items()))
    if series:
        caption = "What each method gains for its damage on validation, at the multipliers that were tried."
        yield line_chart(caption, gain, series, f"{KL_REPLY.label} (nats)", log_steps=True, reference=0)


def _blocks(run: Run, claim: str) -> Iterator[Block]:
    effect, *beside = sorted(select(run, EXPERIMENT, method=claim), key=lambda r: r.variant != EFFECT)
    figures = [(r, m) for r in (effect, *beside) for m in r.measurements if m.step is None]
    metrics = {m.metric: metric_of(EXPERIMENT, m.metric, run) for _, m in figures}
    rows = [[r.variant.replace("_", " "), metrics[m.metric].label, format_measurement(m)] for r, m in figures]
    caption = f"{CLAIMS[claim].statement}, on {effect.dataset}."
    yield Table(
        caption, ["Part", "Figure", "Value"], rows, list(_design_notes(effect)), list(metrics.values())
    )
    yield from _gain_for_damage(beside, metric_of(EXPERIMENT, "log_odds_fall", run))
