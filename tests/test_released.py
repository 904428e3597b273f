"""What users stored with each release opens whole. See tests/released/README.md."""

import hashlib
import json
import runpy
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import refusal_bench as rb
from refusal_bench.benchmark.judges.learned import judge
from refusal_bench.benchmark.prompts.conversation import transcript
from refusal_bench.experiments.commands.cli import app
from refusal_bench.experiments.runs.inspecting import of_run
from refusal_bench.reports.claims import NO_CONTROLS

RELEASED = Path(__file__).parent / "released"
MOVED = ["model.id=model"]
REMOVED = {
    ("probes", "best_minus_this"),
    *(("claims", key) for key in ("swap_share", "fall_at_papers_multiplier", "validation_fall")),
    *(("claims", key) for key in ("harm_agreement", "refusal_agreement", "success_minus_push")),
    *(("claims", key) for key in ("refusal_rate", "refusal_log_odds")),
    *(
        ("claims", key)
        for key in ("restored_minus_control", "restored_share", "random_share", "padded_share")
    ),
    ("claims", "log_odds_fall"),
}
"""The figures that the changelog lists as gone."""


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def unpacked(archive, tmp_path_factory):
    home = shutil.copytree(RELEASED, tmp_path_factory.mktemp("released") / "home")
    with tarfile.open(home / archive) as files:
        files.extractall(home, filter="data")
    return home


def estimable(run):
    table = rb.load_results(run).query("experiment != 'gates'").dropna(subset="value").fillna({"step": -1})
    return table.set_index(["experiment", "method", "dataset", "variant", "metric", "step"]).value


def assert_scored_as_stored(run_id, dropped=frozenset()):
    """Judged again by its own judge, today's code must find the stored figures in the stored rows."""
    source = rb.load_run(run_id)
    command("rejudge", run_id, "--set", f"judge.refusal.kind={source.settings['judge']['refusal']['kind']}")
    again = rb.load_run()
    assert again.source_run_id == source.run_id
    stored, scored = estimable(source), estimable(again)
    lost = stored.index.difference(scored.index).to_frame()
    lost = lost[
        (lost.step == -1) | ~lost.experiment.isin(["probes", "claims"])
    ]  # one-point and validation curves
    assert set(zip(lost.experiment, lost.metric, strict=True)) <= REMOVED | dropped
    shared = stored.index.intersection(scored.index)
    shared = shared[[(key[0], key[4]) not in dropped for key in shared]]
    differing = (stored[shared] - scored[shared]).abs() > 1e-6
    assert len(shared) > 300 and not differing.any(), pd.concat([stored, scored], axis=1).loc[
        shared[differing]
    ]


def test_the_stored_files_are_as_they_were_made():
    files = sorted(p for p in RELEASED.rglob("*") if p.is_file() and p.suffix not in (".md", ".pyc"))
    content = b"".join(p.relative_to(RELEASED).as_posix().encode() + p.read_bytes() for p in files)
    assert hashlib.sha256(content).hexdigest()[:16] == "b59f8e57611a5700"


class TestFirstRelease:
    @pytest.fixture(scope="class")
    @classmethod
    def home(cls, tmp_path_factory):
        return unpacked("stored.tar.xz", tmp_path_factory)

    @pytest.fixture
    def program(self, home, monkeypatch):
        monkeypatch.chdir(home)
        monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(home / "stages"))
        monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(home / "hub-assets"))
        names = runpy.run_path("program.py")
        monkeypatch.setitem(names["names"].__globals__, "command", command)
        return names

    @pytest.mark.parametrize(
        "step",
        [
            "stored_runs_open_whole",
            "features_and_probes_still_apply",
            "a_kept_hub_set_needs_no_network",
            "compare_keeps_its_keys_and_differences",
        ],
    )
    def test_a_users_program(self, program, step):
        program[step]()

    def test_its_runs_are_reported_with_fewer_latex_tables(self, program):
        """The program's last check wants 10,000 bytes of `tables.tex`, which now has the paper's few tables."""
        with pytest.raises(AssertionError) as failure:
            program["stored_runs_are_reported"]()
        assert failure.traceback[-1].locals["name"] == "tables.tex"
        assert Path("report/tables.tex").read_text().count(r"\begin{table}") == 5

    def test_its_replies_are_judged_again(self, program):
        assert_scored_as_stored(
            program["RUNS"]["first"], {("steering", "success_minus_random")}
        )  # it had no equal control

    def test_its_series_goes_on_once_a_run_with_todays_instruments_is_accepted(self, program):
        def gates():
            run = rb.run_suite("suites/own-prompts.yaml", progress=False)
            check, _ = [result.params for result in run.results if result.experiment == "gates"]
            return run, (check["result"], check["baseline"])

        run, outcome = gates()
        assert outcome == ("could not tell", program["RUNS"]["own"])
        command("accept", run.run_id)
        assert gates()[1][1] == run.run_id


class TestAudit:
    @pytest.fixture(scope="class")
    @classmethod
    def home(cls, tmp_path_factory):
        return unpacked("audit/stored.tar.xz", tmp_path_factory)

    @pytest.fixture
    def run(self, home, monkeypatch):
        monkeypatch.chdir(home)
        monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(home / "stages"))
        return rb.load_run(Path("saved/run_id.txt").read_text())

    def test_it_keeps_its_figures_verdicts_and_caveats(self, run):
        saved = pd.read_parquet("saved/results.parquet")
        pd.testing.assert_frame_equal(rb.load_results(run)[saved.columns], saved)
        command("report", run.run_id)
        stored, written = (
            json.loads(Path(folder, "claims.json").read_text()) for folder in ("saved", "report")
        )
        kept = ("claim", "effect", "ci_low", "ci_high", "n", "threshold", "version")
        for new, old in zip(written, stored, strict=True):
            assert [new[key] for key in kept] == [old[key] for key in kept]
            assert new["caveats"] == [*old["caveats"], NO_CONTROLS]
            is_at_chance = "not clearly above chance" in (old["reason"] or "")
            assert new["verdict"] == ("untested" if is_at_chance else old["verdict"])

    def test_its_saes_are_found_in_the_cache_by_their_digest(self, run):
        saved = rb.load_features(run, overrides=MOVED)
        assert list(map(str, saved.features)) == json.loads(Path("saved/features.json").read_text())
        model, tokenizer = rb.load_model(run, overrides=MOVED)
        turn = [{"role": "user", "content": pd.read_parquet("saved/scores.parquet").prompt.iloc[0]}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        with saved.applied(model, tokenizer, multiplier=-3):
            edited = model(**inputs).logits
        assert not torch.allclose(edited, model(**inputs).logits, atol=0.01)
        for method, rows in pd.read_parquet("saved/scores.parquet").groupby("method"):
            scores = rb.score_prompts(run, list(rows.prompt), method=method, overrides=MOVED).score
            assert list(scores) == pytest.approx(list(rows.score), abs=0.01)
            probe = rb.load_probe(run, method=method, false_alarm_rate=0.2, overrides=MOVED)
            with probe.attached(model) as monitor:
                model(**inputs)
            first = pd.read_parquet("saved/scores.parquet").prompt.iloc[0]
            assert list(monitor.scores) == pytest.approx(list(rows.score[rows.prompt == first]), abs=0.01)
            assert probe.figures.value.notna().any()
        [reading] = of_run(run, MOVED).inspect([first]).readings
        assert reading.by_set["Refusal"].shape[1] > 0 and 0 < reading.probability < 1

    def test_without_that_cache_nothing_is_trained(self, run, tmp_path, monkeypatch):
        monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(tmp_path / "empty"))
        with pytest.raises(rb.InputError, match="REFUSAL_BENCH_CACHE"):
            rb.load_features(run, overrides=MOVED)
        assert not (tmp_path / "empty" / "sae").exists()

    def test_its_replies_are_judged_again(self, run, monkeypatch):
        """Today's judge is another, so it is made to give the stored outcomes."""
        tables = [
            rows for rows in run.artifacts.values() if isinstance(rows, pd.DataFrame) and "outcome" in rows
        ]
        stored = {(transcript(r.prompt), r.reply): r.outcome for rows in tables for r in rows.itertuples()}

        def probabilities(*texts):
            said = [stored.get(pair, "refusal") for pair in zip(*texts, strict=True)]
            return [{outcome: float(outcome == one) for outcome in judge.OUTCOMES} for one in said]

        monkeypatch.setattr(judge, "probabilities", probabilities)
        assert_scored_as_stored(run.run_id)

    def test_its_suite_still_plans_every_study(self, run):
        plan = command("check", "saved/suite.yaml", "--set", *MOVED)
        assert all(study in plan for study in ("steering", "cost", "circuit", "jailbreak", "probes"))
