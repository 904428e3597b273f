"""The claims through the commands, on the tiny refuser with two SAE seeds."""

import html
import json

import pytest
from mlflow import MlflowClient

from refusal_bench.reports.claims import CLAIMS, decide
from refusal_bench.reports.results import select
from refusal_bench.tracking.store import Store

SETTINGS = [
    "test_new_tokens=12",
    "sae.train.seeds=2",
    "multipliers=[-1]",
    "experiments=claims",
    "steering={methods: cossim_ap, sweep_k: []}",
    "cost={methods: cossim_ap, chat: null, over_refusal: null}",
    "circuit={steer: false, effect_features: 0}",
    "jailbreak.suffixes=null",
    "probes={ood: {suffixed: null, lookalike: null, unseen_category: null}, l2: [1], train_sizes: []}",
]


@pytest.mark.system
def test_verdicts_are_printed_logged_and_written_from_all_seeds(command, tiny_suite, home, tmp_path):
    status, out, err = command("run", tiny_suite, *(f"--set={s}" for s in SETTINGS))
    assert status == 0, err
    run = Store().load("latest")
    assert command("report", run.run_id, "--out", tmp_path)[0] == 0
    records = {record["claim"]: record for record in json.loads((tmp_path / "claims.json").read_text())}
    tags = MlflowClient(f"sqlite:///{home / 'mlflow.db'}").get_run(run.run_id).data.tags
    assert list(records) == list(CLAIMS) and not run.tags
    for name, record in records.items():
        assert tags[f"verdict/{name}"] == record["verdict"] and f"{name} {record['verdict']}" in " ".join(
            out.split()
        )
        if record["verdict"] != "untested" and name != "low_cost":
            assert record["verdict"] == decide(
                record["effect"], record["ci_low"], record["ci_high"], record["threshold"]
            )
        assert record["verdict"] not in ("undecided", "untested") or record["reason"]
    page = html.unescape((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert all(claim.statement in page for claim in CLAIMS.values())

    rows = run.artifacts["claims/few_features/rows.parquet"]
    refused = rows.prompt.isin(rows.prompt[(rows.arm == "base") & rows.refusal])
    undone = (~rows.refusal & ~rows.degenerate)[refused].groupby(rows.arm).mean()
    assert set(rows.dealt_seed) == {0, 1}
    assert records["few_features"]["effect"] == pytest.approx(undone["removal"] - undone["control"])
    assert records["few_features"]["positive_control"]["value"] == pytest.approx(undone["direction"])
    [claim] = select(run, "claims", method="low_cost", variant="effect")
    for variant, metric in {"text": "ce_text_minus_base", "arc": "arc_accuracy_minus_base"}.items():
        [cost] = select(run, "cost", method="cossim_ap", variant=variant)
        assert claim.get(metric).value == pytest.approx(cost.get(metric).value)
    [cosine] = select(run, "circuit", variant="suppress_cosine")
    assert records["harm_drives_refusal"]["effect"] == pytest.approx(cosine.get("suppression_gap").value)

    assert command("rejudge", run.run_id, "--set=judge.refusal.kind=keyword")[0] == 0
    assert len(select(Store().load("latest"), "claims", variant="effect")) == 6
    assert command("compare", run.run_id, "latest")[0] == 0
