"""`make bench`: a cold audit, then our work and its baselines, each at its best batch size. It writes bench.json."""

import shutil
import sys
from argparse import ArgumentParser
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.table import Column, Table

from tools.speed.agreement import agreement
from tools.speed.measuring import Timing, climb, command, in_new_process, repeated
from tools.speed.output import publish
from tools.speed.workload import AUDITED, MODEL, Sizes

SIDES = {
    "steered": "tools.speed.ours.steered",
    "generate": "tools.speed.baselines.generate",
    "sae_lens": "tools.speed.baselines.sae_lens",
    "recipe": "tools.speed.baselines.recipe",
    "attributed": "tools.speed.ours.attributed",
    "attribution_recipe": "tools.speed.baselines.attribution_recipe",
}
STUDY = {"study": "tools.speed.study.ours", "study_generate": "tools.speed.study.generate"}
RATIOS = {
    "vs_recipe": ("steered", "recipe"),
    "vs_sae_lens": ("steered", "sae_lens"),
    "vs_generate": ("steered", "generate"),
    "attribution_vs_recipe": ("attributed", "attribution_recipe"),
    "study_vs_generate": ("study", "study_generate"),
}
_AUDIT = Path("bench-audit").absolute()
_RECIPE_BATCH = 8
"""The attribution recipe's largest, which takes over 8 GB."""


def _measure(side, load, batch_size, repeats=1):
    timing = in_new_process("tools.speed.measuring.timed", side, load, batch_size, repeats)
    sys.stderr.write(f"{side}, batches of {batch_size}: {timing} s, {timing.peak_gb:.2f} GB\n")
    return timing


def _search(name, load):
    """The best batch size, its timings, and the seconds of each size that was tried.

    A baseline's batches share nothing, so it is timed on one of them, and that is scaled to all the prompts.
    """
    count = load.sizes.attribution_prompts if name.startswith("attribut") else load.sizes.prompts
    most, ours = _RECIPE_BATCH if name == "attribution_recipe" else count, ".ours." in SIDES[name]

    def measure(size, repeats=1):
        timing = _measure(SIDES[name], load if ours else load.first(size), size, repeats)
        return timing if ours else replace(timing, times=tuple(t * count / size for t in timing.times))

    tried = climb(measure, most)
    size = min(tried, key=lambda size: tried[size].seconds)
    return size, repeated(tried[size], partial(measure, size)), {size: t.seconds for size, t in tried.items()}


def _study(side, study):
    """Its conditions are so small that each is best as one batch."""
    measure = partial(_measure, side, study, 128)
    return 128, repeated(measure(), measure), {}


def _audit(device, again):
    if not again:
        shutil.rmtree(_AUDIT, ignore_errors=True)
        _AUDIT.mkdir()
        options = "--effort", "quick", "--set", f"model.device={device}", "--out", _AUDIT
        timing = command(_AUDIT, "audit", AUDITED, *options)
        (_AUDIT / "timing").write_text(f"{timing.seconds / 60} {timing.peak_gb}")
    return dict(
        zip(
            ("audit_minutes", "audit_peak_gb"),
            map(float, (_AUDIT / "timing").read_text().split()),
            strict=True,
        )
    )


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--keep-audit", action="store_true", help="Take the last audit as it was timed.")
    options, sizes = parser.parse_args(), Sizes()
    fetch = partial(in_new_process, "refusal_bench.benchmark.models.checkpoint.model_folder")
    model, audited = fetch(MODEL, None), fetch(AUDITED, None)
    figures = _audit(options.device, options.keep_audit)
    study = in_new_process(
        "tools.speed.study.record", next(_AUDIT.glob("*.yaml")), _AUDIT, sizes.study_requests
    )
    limit = in_new_process("tools.speed.limit.measure", audited, study.hardware, sizes)
    sys.stderr.write(f"{limit}\n")
    with TemporaryDirectory() as folder:
        searched = {name: _study(side, replace(study, folder=Path(folder))) for name, side in STUDY.items()}
        load = in_new_process("tools.speed.preparation.prepare", model, Path(folder), sizes, options.device)
        unedited = _measure("tools.speed.ours.unedited", load, sizes.prompts)
        searched |= {name: _search(name, load) for name in SIDES}
    best = {name: timing for name, (_, timing, _) in searched.items()}
    agreed, problems = agreement({name: t.output for name, t in (best | {"unedited": unedited}).items()})
    if problems:
        sys.exit(" ".join([*problems, "The sides did different work, so no ratio is given."]))

    table = Table(Column("Key", no_wrap=True), "Value", "Seconds", "Theirs", "GB", "Theirs")
    for key, (ours, theirs) in ((key, map(best.get, pair)) for key, pair in RATIOS.items()):
        figures[key] = theirs.seconds / ours.seconds
        figures[f"{key}_memory"] = ours.peak_gb / theirs.peak_gb
        table.add_row(
            key, f"{figures[key]:.2f}", str(ours), str(theirs), f"{ours.peak_gb:.1f}", f"{theirs.peak_gb:.1f}"
        )
    whole = Timing(tuple(limit["seconds"]), 0, None)
    figures["share_of_limit"] = limit["products_seconds"] / whole.seconds
    table.add_row(
        "share_of_limit", f"{figures['share_of_limit']:.2f}", str(whole), f"{limit['products_seconds']:.1f}"
    )
    table.add_row(
        "audit_minutes", f"{figures['audit_minutes']:.1f}", "", "", f"{figures['audit_peak_gb']:.1f}"
    )
    table.caption = (
        "Seconds are a median, with the range. Replies equal to a baseline's: "
        f"{min(agreed['same_replies'].values()):.0%} at worst, and the edit changes "
        f"{agreed['replies_changed_by_edit']:.0%}. "
        f"Attribution's relative error is {agreed['attribution_error']:.1e}."
    )
    sides = {
        name: {
            "batch_size": size,
            "peak_gb": timing.peak_gb,
            "seconds": timing.times,
            "seconds_by_batch_size": tried,
        }
        for name, (size, timing, tried) in searched.items()
    }
    details = {"audited": AUDITED, "study_conditions": len(study.calls), "limit": limit}
    publish("bench.json", figures | details | {"agreement": agreed, "sides": sides}, table, options.device)


if __name__ == "__main__":
    main()
