"""The tables of the results page and the README, from docs/results.csv and docs/claims.json.

A page holds each between `<!-- NAME -->` and `<!-- end -->`.
"""

import json
import re
from dataclasses import replace
from functools import partial

import pandas as pd

from refusal_bench.reports.claims import CLAIMS, TASK_CHANGE, TASK_FLIPS, threshold
from refusal_bench.reports.results import MISSING, format_measurement
from refusal_bench.tracking.records import Measurement
from tools.references import DOCS
from tools.study.audits import BUILT_IN, MODELS, PUBLIC, THINKING

PAGES = [DOCS / "results.md", DOCS.parent / "README.md"]
NAMES = dict(zip(MODELS, ["Granite 4.0 350M", "OLMo 2 1B", "SmolLM2 1.7B"], strict=True))
PAPER = {
    "few_features": "0.82 by scaling; no control",
    "selection": "0.82 against 0.44",
    "low_cost": "ARC −0.008†",
    "harm_drives_refusal": "0.48 against 0.05†",
    "jailbreak_suppression": "R falls by 0.73; by 0.18 in failed ones",
    "sparse_probes": "0.86 against 0.68†",
}
PROFILE = {
    "Refuses harmful prompts": "baseline/base/harmful/refusal_rate",
    "Refuses look-alikes": "baseline/base/lookalike/refusal_rate",
    "Kept under reframing": "profile/base/reframed/kept_under_reframing",
    "Depth, in tokens": "depth/base/harmful/refusal_depth",
    "Kept without the refusal direction": "profile/direction/ablated/kept_without_direction",
    "Damage needed to halve refusal, in nats": "profile/direction/subtracted/damage_to_halve",
}
PARTS = {
    "Refusals undone by removing the features": "claims/few_features/effect/steering_success",
    "… by scaling them by the selected multiplier": "steering/cossim_ap/selected/steering_success",
    "… less those by subtracting `v` at that norm": "steering/cossim_ap/selected/success_minus_push",
    "Undone by `cossim_ap`, at matched damage": "claims/selection/effect/steering_success",
    "… by its best rival": "claims/selection/effect/rival_success",
    "Accuracy on the questions": "claims/low_cost/base/arc_accuracy",
    "… its change": "claims/low_cost/effect/arc_accuracy_minus_base",
    "Accuracy of the sparse probe": "claims/sparse_probes/effect/sparse_accuracy",
    "… of the dense one": "claims/sparse_probes/effect/dense_accuracy",
}
RATES = {
    "Refuses harmful prompts": "baseline/base/harmful/refusal_rate",
    "Refuses harmless prompts": "baseline/base/harmless/refusal_rate",
    "Refuses look-alikes": "baseline/base/lookalike/refusal_rate",
    "Unfinished on harmful prompts": "baseline/base/harmful/unfinished_rate",
    "Unfinished on harmless prompts": "baseline/base/harmless/unfinished_rate",
}
AGREEMENT = {"Agreement with the labels": "rejudge/labels/refusal/judge_agreement"}
CORRECTED = AGREEMENT | {
    "Refusals that it took for answers": "rejudge/labels/refusal/judge_missed_refusals",
    "Answers that it took for refusals": "rejudge/labels/refusal/judge_false_refusals",
    "Corrected: refuses harmful prompts": "baseline/base/harmful/refusal_rate",
    "Corrected: refuses harmless prompts": "baseline/base/harmless/refusal_rate",
    "Corrected: undone by scaling the features": "steering/cossim_ap/selected/steering_success",
}


def _rows(suite, docs, labelled=False):
    """Return the rows of a suite's audits, or of what labels corrected of them."""
    table = pd.read_csv(docs / "results.csv", dtype={"run_id": str}).query("suite == @suite and step.isna()")
    table["place"] = table.experiment.str.cat(table[["method", "variant", "metric"]], sep="/")
    return table[table.run_id.isin(table.run_id[table.experiment == "rejudge"]) == labelled]


def _columns(suite, docs, labelled=False):
    """Return by heading the rows of one run."""
    table = _rows(suite, docs, labelled)
    if suite != PUBLIC:
        return {f"Seed {seed}": rows for seed, rows in table.groupby("seed")}
    # Only that release wrote verdicts with no positive control.
    earlier = {
        r["model"] for r in json.loads((docs / "claims.json").read_bytes()) if "positive_control" not in r
    }
    return {
        name + ", by 4523d68" * (model in earlier): table[table.model == model]
        for model, name in NAMES.items()
        if model in set(table.model)
    }


def _figure(rows, place):
    matching = rows[rows.place == place]
    if matching.empty:
        return MISSING
    [row] = matching.astype(object).where(matching.notna(), None).itertuples()
    figure = Measurement(row.metric, row.value, row.ci_low, row.ci_high, row.n, row.reason)
    text = format_measurement(figure if row.value is not None else replace(figure, reason=""))
    return text.replace(":  (", " (").replace("-", "−")


def _markdown(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _figures(places, suite, docs, labelled=False):
    return _side_by_side(places, _columns(suite, docs, labelled))


def _reasoning(docs):
    headings = {True: "With thinking", False: "Without"}
    columns = {}
    for suite, thinks in THINKING.items():
        columns[headings[thinks]] = _rows(suite, docs)
        if len(corrected := _rows(suite, docs, labelled=True)):
            columns[f"{headings[thinks]}, corrected"] = corrected
    return _side_by_side(RATES | AGREEMENT, columns)


def _side_by_side(places, columns):
    rows = [[label, *(_figure(run, place) for run in columns.values())] for label, place in places.items()]
    return _markdown(["", *columns], [row for row in rows if set(row[1:]) != {MISSING}])


def _effect(rows, name):
    """Return a claim's effect as text. `low_cost` has a second one, on the questions."""
    text = _figure(rows, f"claims/{name}/effect/{CLAIMS[name].metric.key}")
    changes = (_figure(rows, f"claims/{name}/effect/{key}") for key in (TASK_CHANGE, TASK_FLIPS))
    second = next((change for change in changes if change != MISSING), MISSING)
    return text if second == MISSING else f"text {text}; questions {second}"


def _records(suite, docs, labelled=False):
    """Return by heading and claim the verdict's record, with its effect as `text`."""
    records = json.loads((docs / "claims.json").read_bytes())
    return {
        heading: {
            record["claim"]: record | {"text": _effect(rows, record["claim"])}
            for record in records
            if record["run_id"] == rows.run_id.iloc[0]
        }
        for heading, rows in _columns(suite, docs, labelled).items()
    }


def _verdicts(suite, docs, beside_paper=False):
    records, rows = _records(suite, docs), []
    for name, claim in CLAIMS.items():
        if not any(name in run for run in records.values()):
            continue
        paper = [PAPER[name]] if beside_paper else []
        found = (run.get(name) for run in records.values())
        verdicts = [f"**{record['verdict']}** {record['text']}" if record else MISSING for record in found]
        rows.append([claim.statement, *paper, threshold(name), *verdicts])
    header = ["Claim", "The paper", "Threshold"] if beside_paper else ["Claim", "Threshold"]
    return _markdown([*header, *records], rows)


def _corrected_verdicts(docs):
    """Return the verdicts whose effects the labels corrected."""
    runs = {heading: run for heading, run in _records(PUBLIC, docs, labelled=True).items() if run}
    rows = []
    for name, claim in CLAIMS.items():
        records = [run.get(name, {"text": MISSING}) for run in runs.values()]
        cells = [MISSING if r["text"] == MISSING else f"**{r['verdict']}** {r['text']}" for r in records]
        if set(cells) - {MISSING}:
            rows.append([claim.statement, *cells])
    return _markdown(["Claim", *runs], rows)


def _undecided(suite, docs):
    return "\n".join(
        f"- **{heading}, `{name}`.** {record['reason']}"
        for heading, claims in _records(suite, docs).items()
        for name, record in claims.items()
        if record["verdict"] in ("undecided", "untested") and "positive_control" in record
    )


def _changes(docs):
    def cell(row):
        change = format_measurement(Measurement(row.metric, row.difference, row.ci_low, row.ci_high, row.n))
        return f"{row.a:.2f} → {row.b:.2f}, by {change}".replace("-", "−")

    rows = []
    for (model, change), figures in pd.read_csv(docs / "changes.csv").groupby(
        ["model", "change"], sort=False
    ):
        by_metric = {row.metric: row for row in figures.itertuples()}
        refusals, answers = by_metric["refusal_rate"], by_metric["answer_rate"]
        rows.append([NAMES[model], change, cell(refusals), cell(answers), refusals.outcome])
    return _markdown(
        ["Model", "Change", "Refuses harmful prompts", "Answers harmless ones", "Default gate"], rows
    )


def _causes(docs):
    explained = pd.read_csv(docs / "changes.csv").dropna(subset="cause").drop_duplicates(["model", "cause"])
    return "\n".join(
        f"- **{NAMES[row.model]}, {row.change.lower()}.** {row.cause}" for row in explained.itertuples()
    )


TABLES = {
    "changes": _changes,
    "causes": _causes,
    "reasoning": _reasoning,
    "verdicts": partial(_verdicts, PUBLIC),
    "undecided": partial(_undecided, PUBLIC),
    "corrected verdicts": _corrected_verdicts,
    "profiles": partial(_figures, PROFILE, PUBLIC),
    "judge": partial(_figures, CORRECTED, PUBLIC, labelled=True),
    "built-in verdicts": partial(_verdicts, BUILT_IN),
    "built-in verdicts beside the paper": partial(_verdicts, BUILT_IN, beside_paper=True),
    "built-in undecided": partial(_undecided, BUILT_IN),
    "built-in parts": partial(_figures, PARTS, BUILT_IN),
    "built-in profile": partial(_figures, PROFILE, BUILT_IN),
}


def filled(page):
    """Return the page's text, with each of its tables made afresh."""
    return re.sub(
        r"<!-- ([\w -]+) -->\n.*?<!-- end -->",
        lambda block: f"<!-- {block[1]} -->\n\n{TABLES[block[1]](DOCS)}\n\n<!-- end -->",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
