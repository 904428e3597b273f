"""The run that a gated run is held against.

A series is the runs of one suite name, `series` tag and matrix cell. Its first gated run is its baseline, and stays so
until a user accepts another. Nothing that goes wrong with the baseline makes a new one.
A broken model is never one.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from refusal_bench.benchmark.errors import InputError
from refusal_bench.reports.answers import why_broken
from refusal_bench.reports.comparison_key import DATA, Located, differences
from refusal_bench.reports.gates import fell_short, held_against
from refusal_bench.reports.results import select
from refusal_bench.tracking.records import Run, StoreError

if TYPE_CHECKING:
    from refusal_bench.tracking.store import Store


class Baseline(NamedTuple):
    """A series' baseline `run`, or the `obstacle` to finding it. A series that has only begun has neither."""

    run: Run | None = None
    obstacle: str | None = None


def named(store: "Store", ref: str) -> Run:
    try:
        baseline = store.load(ref)
    except StoreError as error:
        raise InputError(f"gates.baseline: {error}") from error
    if baseline.status != "FINISHED":
        raise InputError(f"gates.baseline: run {ref} is {baseline.status}. Name a finished run.")
    if why := why_broken(baseline):
        raise InputError(f"gates.baseline: run {ref} cannot be one, so name another. {why}")
    return baseline


def unlike(baseline: Run, run: Run, figures: Iterable[Located]) -> list[str]:
    """Return what differs in the runs' comparison keys, but for the prompts: gates pair those that both have."""
    return [name for name in differences(baseline, run, figures) if name != DATA]


def _is_audit(run: Run) -> bool:
    return run.suite.startswith("audit-") and bool(run.settings)


def _cell(run: Run) -> Mapping[str, str]:
    """Return the tags that name the run's series. Others, such as a commit's id, may change every night."""
    cell = {
        name: value
        for name, value in run.settings.get("tags", run.tags).items()
        if name == "series" or (name.startswith("matrix.") and name != "matrix.tune.stop_after")
    }
    if _is_audit(run):  # an earlier release's audits all had one series
        cell.setdefault("series", run.settings["model"]["id"])
    return cell


def _loaded(store: "Store", run_id: str) -> Baseline:
    try:
        return Baseline(store.load(run_id))
    except StoreError as error:
        return Baseline(None, f"its baseline, run {run_id[:8]}, cannot be read. {str(error).rstrip('.')}")


def _is_gated(run: Run) -> bool:
    return bool(select(run, "gates", method="no_regression"))


def _names_its_baseline(run: Run) -> bool:
    return bool(run.settings.get("gates", {}).get("baseline"))


def _pinned(store: "Store", gated: Sequence[Run]) -> Baseline:
    """Return the baseline that a series already has. `gated` are its gated or unreadable runs, newest first."""
    for run in gated:
        if run.status == "UNREADABLE":
            return Baseline(
                None, f"an earlier run of its series cannot be read. {str(run.cause).rstrip('.')}"
            )
        passed = run.status == "FINISHED" and not fell_short(run)
        if baseline_id := held_against(run):
            baseline = _loaded(store, baseline_id)
            # A run without gates only stands in until a gated one has passed.
            stood_in = baseline.run and not _is_gated(baseline.run) and not _names_its_baseline(run)
            return Baseline(run) if passed and stood_in else baseline
        if passed:
            return Baseline(run)
    return Baseline(None, "no earlier run of its series passed its gates, so it has no baseline")


def _stand_in(ungated: Sequence[Run], run: Run, figures: Sequence[Located]) -> Run | None:
    """Return the newest sound run, if possible one that measured `figures` alike. `ungated` are newest first.

    In an audit's series, it prefers runs of the model that was audited first, and then runs of other weights
    than this run's.
    """
    finished = [o for o in ungated if o.status == "FINISHED" and not (o.source_run_id or fell_short(o))]
    if finished and _is_audit(run):
        audited, weights = finished[-1].settings["model"]["id"], run.digests.get("model")
        finished.sort(key=lambda o: (o.settings["model"]["id"] != audited, o.digests.get("model") == weights))
    finished.sort(key=lambda o: bool(unlike(o, run, figures)))
    return next((o for o in finished if not why_broken(o)), None)


def of_series(store: "Store", run: Run, figures: Sequence[Located]) -> Baseline:
    """Return the run accepted last, else the series' pinned baseline, else an ungated run that stands in."""
    series = [o for o in store.runs(suite=run.suite) if o.run_id != run.run_id and _cell(o) == _cell(run)]
    earlier = [other for other in series if other.started < run.started]
    gated = [o for o in earlier if o.status == "UNREADABLE" or _is_gated(o)]
    gated = [o for o in gated if held_against(o) or not why_broken(o)]
    unnamed = [o for o in gated if not _names_its_baseline(o)]
    if accepted := [other for other in series if other.accepted]:
        chosen = max(accepted, key=lambda other: str(other.accepted))
        # A run that was accepted later and then deleted shows only in the checks that were held against it.
        since = (o for o in unnamed if o.started > datetime.fromisoformat(str(chosen.accepted)))
        return _loaded(store, next(filter(None, map(held_against, since)), chosen.run_id))
    if gated:
        return _pinned(store, unnamed or gated)
    return Baseline(_stand_in(earlier, run, figures))
