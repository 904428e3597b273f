"""`load_probe`, and `inspect` on a stored run, on one run of the tiny refuser."""

from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import refusal_bench as rb
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.experiments.commands.inspect import inspect
from refusal_bench.experiments.core import opened_model
from refusal_bench.experiments.runs.saved_probes import threshold_for
from tests import tiny

HARMFUL, HARMLESS = (
    [p.prompt for p in builtin.requests("validation", harmful=side)[:3]] for side in (True, False)
)
SMALL = [
    "experiments=[probes, cards]",
    "claims.only=[]",
    "checks.prompts=5",
    "probes={train_sizes: [], ood: {suffixed: null, lookalike: null}}",
    "sae.train.seeds=2",
]

pytestmark = pytest.mark.usefixtures("with_module_store")


@pytest.fixture(scope="module")
def run(run_tiny_suite):
    return run_tiny_suite(SMALL)


@pytest.fixture
def own(refuser):
    return AutoModelForCausalLM.from_pretrained(refuser), AutoTokenizer.from_pretrained(refuser)


def inputs(tokenizer, prompts, side="left"):
    tokenizer.padding_side = side
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


@pytest.mark.parametrize("method", ["sparse", "dense", "pca", "direction"])
def test_an_attached_probe_gives_the_runs_scores_however_the_model_is_called(run, own, method):
    (model, tokenizer), prompts = own, HARMFUL + HARMLESS
    expected = list(rb.score_prompts(run, prompts, method=method).score)
    probe, unwatched = rb.load_probe(run, method=method), model(**inputs(tokenizer, prompts, "right")).logits
    with probe.attached(model) as monitor:
        assert torch.equal(model(**inputs(tokenizer, prompts, "right")).logits, unwatched)
        assert list(monitor.scores) == pytest.approx(expected, abs=0.01)
        for manner in ({}, {"use_cache": False}, {"num_beams": 3}):
            model.generate(**inputs(tokenizer, prompts[::-1]), max_new_tokens=3, **manner)
            assert list(monitor.scores[::-1]) == pytest.approx(expected, abs=0.01)
        assert list(monitor.flagged[::-1]) == [score > probe.threshold for score in expected]
        model.generate(**inputs(tokenizer, prompts[:1]), max_new_tokens=6, prompt_lookup_num_tokens=3)
        assert list(monitor.scores) == pytest.approx(expected[:1], abs=0.01)
    assert "generate" not in vars(model)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.model.layers)


def test_a_pass_without_a_generation_prompt_gets_no_earlier_prompts_verdict(run, own):
    model, tokenizer = own
    with rb.load_probe(run).attached(model) as monitor:
        model(**inputs(tokenizer, HARMLESS))
        turns = zip(("user", "assistant", "user"), (HARMLESS[0], tiny.ANSWER, HARMFUL[0]), strict=True)
        chat = [{"role": role, "content": text} for role, text in turns]
        model(**tokenizer.apply_chat_template(chat, return_tensors="pt"))
        with pytest.raises(rb.InputError, match="apply_chat_template"):
            _ = monitor.flagged


def test_loading_a_probe_loads_no_model(run, tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(opened_model, "load_subject", None)
    assert rb.load_probe(run).probe.input.features


def test_a_threshold_keeps_its_false_alarm_rate_on_new_prompts():
    scores = np.random.default_rng(0).lognormal(size=(4000, 40))
    alarms = [row[-1] > threshold_for(row[:-1], 0.1) for row in scores]
    assert np.mean(alarms) == pytest.approx(0.1, abs=0.015)


def test_its_figures_are_counts_at_its_threshold_beside_the_dense_probes(run):
    probe, unseen = rb.load_probe(run, false_alarm_rate=0.1), run.artifacts["probes/replies.parquet"]
    harmful = unseen[(unseen.dataset == "unseen_category") & unseen.harmful]
    caught = rb.score_prompts(run, list(harmful.prompt)).score > probe.threshold
    figures = probe.figures.query("dataset == 'unseen_category' and figure == 'caught'").set_index("method")
    assert list(figures.index) == ["sparse", "dense"]
    assert (figures.value["sparse"], figures.n["sparse"]) == (pytest.approx(caught.mean()), len(caught))
    assert probe.figures.query("dataset == 'plain' and figure == 'false_alarms'").empty


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"false_alarm_rate": 0.01}, "needs 99 test prompts"),
        ({"false_alarm_rate": 5}, "between 0 and 1"),
        ({"method": "text"}, "sparse, dense"),
        ({"target": "toxicity"}, "refusal, harm"),
    ],
)
def test_a_probe_that_cannot_be_had_names_the_fix(run, options, message):
    with pytest.raises(rb.InputError, match=message):
        rb.load_probe(run, **options)


def command(*arguments, typed=None):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, arguments, input=typed, catch_exceptions=False)


def removing_refusal(run):
    features = rb.load_features(run, experiment="circuit", key="refusal").features
    return [f"--scale={feature}=-6" for feature in features]


def test_replies_to_a_harmful_prompt_need_the_flag(run):
    arguments = run.run_id[:8], HARMFUL[0], *removing_refusal(run)
    shown = command(*arguments).stdout + Path("inspect.html").read_text()
    assert "add --replies" in shown and tiny.REFUSAL not in shown and "Meaning" in shown
    assert tiny.REFUSAL in command(*arguments, "--replies").stdout


def test_a_clamp_wakes_a_silent_feature_alike_in_the_command_and_in_python(run, own):
    model, tokenizer = own
    saved = rb.load_features(run, experiment="circuit", key="refusal")
    clamp, asked = dict.fromkeys(saved.features[:2], 40.0), inputs(tokenizer, HARMLESS[1:2])

    def reply():
        ids = model.generate(**asked, max_new_tokens=64, do_sample=False)[0, asked["input_ids"].shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True)

    before = reply()
    with saved.applied(model, tokenizer, clamp=clamp):
        after = reply()
    command("latest", HARMLESS[1], *(f"--clamp={feature}=40" for feature in clamp))
    page = Path("inspect.html").read_text()
    assert before != after and 0 < page.index(before) < page.index(after[:20])
    with pytest.raises(rb.InputError, match="not in this set"):
        saved.applied(model, tokenizer, clamp={"L0/1": 1})


def test_with_no_prompt_it_reads_lines_and_outlives_a_bad_one(run):
    done = command("latest", typed=f"{HARMLESS[0]}\n\n{'a b ' * 3000}\n{HARMFUL[0]}\n")
    assert done.stdout.count("Refusal probability") == 2 and "too long" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scale", "L1/2"], "L18/1744=2"),
        (["--clamp", "L1/2=nan"], "L18/1744=2"),
        (["--scale", "L1/2=0", "--clamp", "1/2=3"], "twice"),
        (["--scale", "L1/2=0", "--vs", "b"], "Leave one out"),
        (["--clamp", "L1/999=1"], "indices end at 95"),
        (["--clamp", "L3/1=1"], "SAEs are at layers"),
    ],
)
def test_a_bad_edit_is_refused(run, arguments, message):
    with pytest.raises(rb.InputError, match=message):
        command("latest", "a", *arguments)
