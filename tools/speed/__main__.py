"""`make bench`: a cold audit, each command and API call, and our work against its baselines. It writes bench.json.

Everything is timed in the machine's own precision. That the sides do the same work is checked first, in float32.
"""

import sys
from argparse import ArgumentParser
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.table import Column, Table

from tools.speed.agreement import agreement
from tools.speed.interfaces import time_audit, time_interfaces
from tools.speed.measuring import Timing, in_new_process
from tools.speed.output import publish
from tools.speed.workload import AUDITED, MODEL, SIDES, STUDY, Sizes

RATIOS = {
    "vs_recipe": ("steered", "recipe"),
    "vs_sae_lens": ("steered", "sae_lens"),
    "vs_generate": ("steered", "generate"),
    "attribution_vs_recipe": ("attributed", "attribution_recipe"),
    "study_vs_generate": ("study", "study_generate"),
}


def _sides(folder: Path, device: str, sizes: Sizes) -> tuple[dict[str, Timing], dict[str, Any]]:
    """Return each side's timing, and how well the sides agree. `folder` holds the audit."""
    model = in_new_process("refusal_bench.benchmark.models.checkpoint.model_folder", MODEL, None)
    study = in_new_process(
        "tools.speed.study.record", next(folder.glob("**/*quick.yaml")), folder, sizes.study_requests
    )
    load = in_new_process("tools.speed.preparation.prepare", model, folder, sizes, device)
    agreed, problems = agreement(in_new_process("tools.speed.agreement.outputs", load, study))
    if problems:
        sys.exit(" ".join([*problems, "The sides do different work, so no ratio is given."]))
    load = replace(load, dtype=study.hardware.dtype)
    timed = partial(in_new_process, "tools.speed.measuring.best_timing")
    timings = {name: timed(name, load) for name in SIDES}
    return timings | {name: timed(name, study) for name in STUDY}, agreed | {
        "study_conditions": len(study.calls)
    }


def _ratios(timings: dict[str, Timing], limit: dict[str, Any]) -> tuple[dict[str, float], Table]:
    figures = {}
    table = Table(Column("Key", no_wrap=True), "Value", "Seconds", "Theirs", "GB", "Theirs")
    for key, names in RATIOS.items():
        ours, theirs = (timings[name] for name in names)
        figures[key] = theirs.seconds / ours.seconds
        figures[f"{key}_memory"] = ours.peak_gb / theirs.peak_gb
        memory = f"{ours.peak_gb:.1f}", f"{theirs.peak_gb:.1f}"
        table.add_row(key, f"{figures[key]:.2f}", str(ours), str(theirs), *memory)
    whole = Timing(tuple(limit["seconds"]), 0)
    figures["share_of_limit"] = limit["products_seconds"] / whole.seconds
    table.add_row(
        "share_of_limit", f"{figures['share_of_limit']:.2f}", str(whole), f"{limit['products_seconds']:.1f}"
    )
    return figures, table


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device, sizes = parser.parse_args().device, Sizes()
    audited = in_new_process("refusal_bench.benchmark.models.checkpoint.model_folder", AUDITED, None)
    with TemporaryDirectory() as name:
        folder = Path(name)
        audit, products = time_audit(folder, device)
        interfaces = time_interfaces(folder, device)
        timings, agreed = _sides(folder, device, sizes)
    limit = in_new_process("tools.speed.limit.measure", audited, device, sizes, products)

    figures, ratios = _ratios(timings, limit)
    figures |= {"audit_minutes": audit.seconds / 60, "audit_peak_gb": audit.peak_gb}
    figures["audit_share_of_limit"] = limit["audit_products_seconds"] / audit.seconds
    audit_cells = str(audit), f"{limit['audit_products_seconds']:.0f}"
    ratios.add_row("audit_share_of_limit", f"{figures['audit_share_of_limit']:.2f}", *audit_cells)
    ratios.add_row("audit_minutes", f"{figures['audit_minutes']:.1f}", "", "", f"{audit.peak_gb:.1f}")
    ratios.caption = (
        f"Seconds are a median, with the range, in {limit['dtype']}. In float32, replies equal to a baseline's: "
        f"{min(agreed['same_replies'].values()):.0%} at worst, and the edit changes "
        f"{agreed['replies_changed_by_edit']:.0%}. Attribution's relative error is {agreed['attribution_error']:.1e}."
    )
    calls = Table("Command or call", "Seconds", "Peak GB")
    for call, timing in interfaces.items():
        calls.add_row(call, str(timing), f"{timing.peak_gb:.1f}")
    details = {
        "audited": AUDITED,
        "limit": limit,
        "agreement": agreed,
        "sides": {name: vars(timing) for name, timing in timings.items()},
        "interfaces": {name: vars(timing) for name, timing in interfaces.items()},
    }
    publish("bench.json", figures | details, [ratios, calls], device, limit["dtype"])


if __name__ == "__main__":
    main()
