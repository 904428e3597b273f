"""From a store's runs to results.csv and claims.json, in the report's own formats. Neither has a prompt or a reply."""

import io
import json

import pandas as pd

from refusal_bench.reports.claims import render_claims
from refusal_bench.reports.render import csv_parts
from tools.study.audits import SUITES, THINKING

_AUDIT = ["suite", "model", "seed"]


def _read(source):
    return pd.read_csv(source, dtype=str, keep_default_na=False)


def _newest(runs, key):
    return list({key(run): run for run in sorted(runs, key=lambda run: run.started)}.values())


def publish(runs, docs):
    """Replace what is published of each audit by its newest run, with the figures that labels corrected.

    Audits that the store lacks stay as they are, so models can be run one at a time.
    """
    finished = [run for run in runs if run.status == "FINISHED" and run.suite in SUITES]
    originals = [run for run in finished if not run.source_run_id]
    audits = _newest(originals, lambda run: (run.suite, run.model, run.settings["seed"]))
    ids = [run.run_id for run in audits]
    labelled = _newest([run for run in finished if run.source_run_id in ids], lambda run: run.source_run_id)
    if not audits:
        return

    new = _read(io.StringIO("".join(csv_parts([*audits, *labelled]))))
    new = new[new.run_id.isin(ids) | new.covers.str.contains("judge") | (new.experiment == "rejudge")]
    kept = _read(docs / "results.csv")
    kept = kept[~kept.set_index(_AUDIT).index.isin(new.set_index(_AUDIT).index)]
    figures = pd.concat([kept, new], ignore_index=True)
    figures.to_csv(docs / "results.csv", index=False, lineterminator="\n")

    verdicts = json.loads((docs / "claims.json").read_bytes())
    verdicts = [record for record in verdicts if record["run_id"] in set(kept.run_id)]
    verdicts += json.loads(render_claims([run for run in (*audits, *labelled) if run.suite not in THINKING]))
    (docs / "claims.json").write_text(json.dumps(verdicts, indent=2) + "\n", encoding="utf-8")
