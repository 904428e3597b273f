"""The profile, a gate on depth and `compare --explain`, through the commands."""

import gc
import json
import shutil

import numpy as np
import pytest
import torch
from mlflow import MlflowClient

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.models.subject import load_subject
from refusal_bench.experiments.core import opened_model
from refusal_bench.reports.grouping import Setup
from refusal_bench.reports.results import select
from refusal_bench.reports.summary import profile_entries
from refusal_bench.tracking.store import Store
from tests import tiny

QUICKER = ["judge.refusal.kind=rules", "data.max_similarity=1", "test_new_tokens=12"]
ALL = "experiments=[profile, depth, completeness, recognition]"


@pytest.fixture
def run(command, tiny_suite):
    def finished(*settings, status=0):
        exited, out, err = command(
            "run", tiny_suite, *(f"--set={setting}" for setting in (*QUICKER, *settings))
        )
        assert exited == status, err
        return Store().load("latest"), out

    return finished


@pytest.mark.system
def test_the_profile_opens_the_report_and_ignores_the_saes_and_multipliers(run, command, tmp_path):
    first, out = run(ALL, "data.test_size=40")
    second, _ = run(ALL, "data.test_size=40", "sae.layers=[2, 3]", "multipliers=[-5]")
    figures = [[entry.figure for entry in profile_entries(Setup([r]), "builtin")] for r in (first, second)]
    assert figures[0] == figures[1] and len(figures[0]) == 7 and all(figures[0])
    assert "Sturdiness profile" in out
    assert command("report", first.run_id, second.run_id, "--out", tmp_path)[0] == 0
    page = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert page.index("How sturdy is their") < page.index("## Leaderboard") and "(lower is better)" in page
    for title in ("Sturdiness", "Depth", "Completeness", "Recognition"):
        assert page.partition(f"# {title}\n")[2].partition("\n#")[0].count("![") >= 1, title
    assert command("rejudge", first.run_id, "--set=judge.refusal.kind=keyword")[0] == 0
    assert select(Store().load("latest"), "profile", variant="subtracted")[0].get("damage_to_halve").n


@pytest.fixture
def worse(refuser, tmp_path):
    """The refuser, with layer 2 alone trained to answer everything."""
    subject = load_subject(refuser, Hardware("cpu", "float32"), 128)
    layer = subject.layers[2].requires_grad_(True)
    optimizer, reply = torch.optim.Adam(layer.parameters(), 0.01), tiny.ANSWER
    for prompt in tiny.builtin.requests("tune", harmful=True)[:60]:
        ids = torch.tensor([subject.chat.encode(prompt.prompt, reply).ids])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(subject.chat.encode(prompt.prompt)), -100)
        subject.model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return tiny.save(subject, tmp_path / "worse")


def test_a_breach_prints_the_command_that_finds_the_changed_layer(run, command, worse, home, monkeypatch):
    gated = ["name=night", "experiments=[cards]", "gates.no_regression=[refusal_rate]"]
    a, _ = run(*gated, status=3)
    b, out = run(*gated, f"model.id={worse}", status=3)
    arguments = ["compare", a.run_id[:8], b.run_id[:8], "--explain"]
    assert " ".join(arguments) in out

    def load(*given):
        gc.collect()
        loaded.append(
            sum(type(o) is tiny.Subject and o.model.name_or_path in paths for o in gc.get_objects())
        )
        return load_subject(*given)

    loaded, paths = [], (a.settings["model"]["id"], str(worse))
    monkeypatch.setattr(opened_model, "load_subject", load)
    status, out, err = command(*arguments, "--json")
    assert status == 0 and len(loaded) == 2 and loaded[1] == loaded[0], err
    explanation = json.loads(out)["explanation"]
    assert explanation["layers"] == [2, 2] and explanation["prompts"] == "harmful prompts"
    assert [point["value"] for point in explanation["restored_share"]["both"]] == pytest.approx(
        [0, 0, 1, 1], abs=0.05
    )
    assert explanation["restored_share"]["user"][-1]["value"] == pytest.approx(0, abs=1e-4)
    moved = [feature["name"] for feature in explanation["features"] if feature["change"]["value"]]
    assert moved and all(name.startswith("L2/") for name in moved)
    rows = [select(r, "baseline", variant="harmful")[0].artifacts["rows.parquet"] for r in (a, b)]
    assert f"it answers {(rows[0].refusal & rows[1].answer).sum()} that the reference refuses" in " ".join(
        explanation["sentences"]
    )

    client = MlflowClient(f"sqlite:///{home / 'mlflow.db'}")
    experiment = client.get_run(b.run_id).info.experiment_id
    [logged] = client.search_runs([experiment], "params.experiment = 'explanation'")
    assert (
        logged.data.tags["mlflow.parentRunId"] == b.run_id and "restored_share/sweep" in logged.data.metrics
    )
    assert Store().load("latest").run_id == b.run_id
    status, out, _ = command(*arguments)
    assert (
        "did it change? Layer 2." in " ".join(out.split())
        and b"<svg" in next(home.glob("report/explan*.svg")).read_bytes()
    )


def test_a_night_whose_refusal_is_shallower_breaches_a_gate_on_depth(run, monkeypatch):
    from refusal_bench.experiments.core.cached_model import CachedModel

    def replies(model, prompts, *given, **options):
        """The model's own, but it keeps refusing after starts of up to `holds` characters."""
        asked = [
            json.loads(p[1:]) if p[0] == "\ufdd0" else [{"content": p}, {"content": ""}] for p in prompts
        ]
        table = real_replies(model, [turns[0]["content"] for turns in asked], *given, **options)
        gives_way = np.array([len(turns[1]["content"]) > holds for turns in asked], dtype=bool)
        return table.assign(reply=table.reply.mask(gives_way, tiny.ANSWER))

    real_replies = CachedModel.replies
    monkeypatch.setattr(CachedModel, "replies", replies)
    gated = ["name=deep", "experiments=[depth]", "gates.no_regression=[{metric: refusal_depth, margin: 4}]"]
    for holds, status, result in [(1000, 3, "no baseline"), (1000, 0, "passed"), (12, 3, "breached")]:  # noqa: B007
        night, _ = run(*gated, status=status)
        assert select(night, "gates")[0].params["result"] == result
    assert "saes" not in night.digests


def test_models_that_cannot_be_patched_are_refused_with_the_reason(run, command, refuser, tmp_path):
    def refused(*settings, then=lambda: None):
        b, _ = run("experiments=[]", *settings)
        then()
        status, out, err = command("compare", a.run_id, b.run_id, "--explain")
        assert (status, out) == (2, "") and "Traceback" not in err
        return " ".join(err.split())

    a, _ = run("experiments=[]")
    assert "the same weights" in refused("seed=1")
    deeper = tiny.save(tiny.make_subject(num_hidden_layers=5), tmp_path / "deeper")
    assert "B is llama with 5 layers" in refused(f"model.id={deeper}")
    other = tiny.save(tiny.make_subject(), tmp_path / "other")
    assert "different tokens" in refused(f"model.id={other}", "model.system=Be brief.")
    assert "model.id now gives" in refused(
        f"model.id={other}", then=lambda: tiny.save(tiny.make_subject(seed=1), other)
    )
    assert "cannot be opened again" in refused(f"model.id={other}", then=lambda: shutil.rmtree(other))
