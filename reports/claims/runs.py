"""A whole run's verdicts, and the caveats that apply to all of them."""

from collections.abc import Sequence
from dataclasses import replace

from refusal_bench.reports.claims.decision import Verdict, value_and_interval, verdict
from refusal_bench.reports.claims.definitions import CLAIMS, EFFECT, EXPERIMENT
from refusal_bench.reports.comparison_key import trains_saes
from refusal_bench.reports.warnings import POOR_SAE, words
from refusal_bench.tracking.records import Run

_STUDIES = {EXPERIMENT, "steering", "cost", "circuit", "jailbreak", "probes"}

ONE_SEED = "The verdicts rest on one training of the SAEs, and another can reverse them."
POOR_SAES = "An SAE failed its check of quality, so the verdicts may be its doing and not the model's."
NO_CONTROLS = (
    "This run was made before claims had positive controls, so a verdict of absent may describe the test and not the "
    "model. It measured jailbreak_suppression on log-odds, with padding as a control."
)
FOUND_ON_TEST = "The features were found on the tested prompts, so the verdicts may not carry over to others."


def _lacks_controls(run: Run) -> bool:
    """Return whether an earlier release tested the run's claims. Its verdicts stand, with their caveats."""
    effects = [r for r in run.results if (r.experiment, r.variant) == (EXPERIMENT, EFFECT)]
    return any("by_seed" in result.params for result in effects)


def stopped_at_baseline(run: Run) -> bool:
    """Return whether the suite asked for a study that tests a claim, but the run has no result of any."""
    was_asked = not _STUDIES.isdisjoint(run.settings.get("experiments", ()))
    return was_asked and not any(result.experiment in _STUDIES for result in run.results)


def verdicts(run: Run) -> list[Verdict]:
    """Return a verdict on each of the six claims, whether or not the run tested it."""
    if stopped_at_baseline(run):
        reason = "The run stopped before it found any features: see its notes."
        return [Verdict(name, "untested", None, reason) for name in CLAIMS]
    reached = [verdict(name, run.results) for name in CLAIMS]
    if _lacks_controls(run) or not (poor := [note for note in run.warnings if note.code in POOR_SAE]):
        return reached
    reason = f"An SAE failed its check of quality. {words(poor[0])}"
    return [
        replace(v, answer="untested", reason=reason, more_needed=None) if v.figure else v for v in reached
    ]


def tested(run: Run) -> list[Verdict]:
    """Return the verdicts on the claims that the run set out to test."""
    names = {result.method for result in run.results if result.experiment == EXPERIMENT}
    return [v for v in verdicts(run) if v.claim in names]


def side_by_side(runs: Sequence[Run]) -> dict[str, list[Verdict]]:
    """Return each run's verdict, in order, on every claim that any of them tested."""
    names = {v.claim for run in runs for v in tested(run)}
    by_claim = zip(CLAIMS, *map(verdicts, runs), strict=True)
    return {name: of_runs for name, *of_runs in by_claim if name in names}


def has_one_seed(run: Run) -> bool:
    """Return whether the run's verdicts rest on SAEs that it trained under a single seed."""
    reached = tested(run)
    seeded = any(v.figure and "seeds" in v.figure.covers for v in reached)
    return any(value_and_interval(v.figure) for v in reached) and trains_saes(run) and not seeded


def has_poor_saes(run: Run) -> bool:
    """Return whether the run has verdicts, and warned of an SAE's quality under any seed."""
    return any(note.code in POOR_SAE for note in run.warnings) and any(v.figure for v in verdicts(run))


def caveats(run: Run) -> list[str]:
    applying = {
        POOR_SAES: has_poor_saes(run),
        NO_CONTROLS: _lacks_controls(run),
        ONE_SEED: has_one_seed(run),
        FOUND_ON_TEST: run.protocol == "paper" and bool(tested(run)),
    }
    return [caveat for caveat, applies in applying.items() if applies]
