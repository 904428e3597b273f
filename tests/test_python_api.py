"""The calls of docs/python.md, on one run of the tiny refuser."""

import io
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import refusal_bench as rb
from refusal_bench.reports.render import csv_parts
from tests import shadows, tiny

SMALL = [
    "steering={methods: [cossim_ap, random], sweep_k: []}",
    "multipliers=[-3]",
    "checks.prompts=5",
    "claims.only=[]",
]

pytestmark = pytest.mark.usefixtures("with_module_store")


@pytest.fixture(scope="module")
def run(run_tiny_suite):
    return run_tiny_suite(SMALL, only="steering")


def selected(run, method):
    return next(
        r for r in run.results if (r.experiment, r.method, r.variant) == ("steering", method, "selected")
    )


def replies(model, tokenizer, prompts):
    tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def test_results_are_the_reports_figures(run):
    table = rb.load_results()
    expected = pd.read_csv(io.StringIO("".join(csv_parts([run]))), dtype=table.dtypes.to_dict())
    pd.testing.assert_frame_equal(table, expected)
    row = table.query("method == 'base' and variant == 'selected' and metric == 'refusal_rate'").iloc[0]
    assert row.value == selected(run, "base").artifacts["rows.parquet"].refusal.mean()
    pd.testing.assert_frame_equal(rb.load_results([run.run_id[:8], run]), table)
    assert rb.load_results([]).dtypes.equals(table.dtypes)


def test_a_saved_set_gives_a_plain_model_the_runs_steered_replies(run, refuser):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(refuser), AutoTokenizer.from_pretrained(refuser)
    steered, base = (selected(run, method).artifacts["rows.parquet"] for method in ("cossim_ap", "base"))
    saved = rb.load_features()
    with saved.applied(model, tokenizer):
        assert replies(model, tokenizer, steered.prompt) == list(steered.reply) != list(base.reply)
    assert replies(model, tokenizer, base.prompt) == list(base.reply)
    with saved.applied(model, tokenizer, multiplier=1):
        assert replies(model, tokenizer, base.prompt) == list(base.reply)


def test_one_draw_of_a_control_is_the_set_that_its_prompt_met(run):
    result = selected(run, "random")
    key = f"draw {result.artifacts['rows.parquet'].draw.iloc[0]}: global"
    [stored] = (own["features"] for own in result.artifacts["features.json"]["sets"] if own["key"] == key)
    assert [vars(feature) for feature in rb.load_features(run, "random", key=key).features] == stored


def test_other_weights_are_refused_or_warned_of(run, refuser, tmp_path):
    other = tiny.make_subject()
    with pytest.raises(rb.InputError, match=r"model\.id"):
        rb.load_model(run, overrides=[f"model.id={tiny.save(other, tmp_path / 'other')}"])
    with pytest.raises(rb.InputError, match="SAEs"):
        rb.load_features(run, overrides=["sae.layers=[1]"])
    saved = rb.load_features(run, overrides=[f"model.id={shutil.copytree(refuser, tmp_path / 'moved')}"])
    with pytest.warns(UserWarning, match="may mean something else"):
        saved.applied(other.model, other.chat.tokenizer)
    with pytest.raises(rb.InputError, match="4 layers of width 32, not 3 of width 32"):
        saved.applied(tiny.make_subject(num_hidden_layers=3).model, other.chat.tokenizer)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: rb.load_features(run, "cosim"), "method.*'cossim_ap', 'random'"),
        (
            lambda run: rb.load_features(run, "random"),
            "key.*: global",
        ),
        (lambda run: rb.load_features(run, sae_seed=1), "sae_seed"),
        (lambda run: rb.score_prompts(run, ["Hello"]), "has no sparse probe"),
        (lambda _: rb.run_suite("quick", "seed=1"), "overrides is a list"),
        (lambda _: rb.run_suite("quick", {"seed": 1}), "overrides is a list"),
    ],
)
def test_mistakes_name_their_fix(run, call, message):
    with pytest.raises(rb.InputError, match=message):
        call(run)


def test_features_unpickle_in_a_new_process(run):
    features = rb.load_features(run).features
    script = "import pickle, sys; print(*pickle.load(sys.stdin.buffer))"
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(features))
    assert output.decode().split() == [str(feature) for feature in features]


def test_a_matrix_is_left_to_the_command(tiny_suite):
    with pytest.raises(rb.InputError, match="several runs"):
        rb.run_suite(tiny_suite, ["matrix.seed=[0, 1]"])


def test_a_script_keeps_its_own_modules_of_our_names_and_reads_results_without_torch(run, tmp_path):
    script = shadows.write(tmp_path) / "script.py"
    script.write_text(
        "import sys, benchmark, refusal_bench\n"
        "print(refusal_bench.load_results().run_id[0], 'torch' in sys.modules)\n"
        "import experiments.cli, reports\n"
        "print(benchmark.OWNER, experiments.cli.OWNER, reports.OWNER)\n"
    )
    paths = os.pathsep.join([str(tmp_path), str(Path(rb.__file__).parent.parent)])

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": paths}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert python(script) == f"{run.run_id} False\nuser user user\n"
    assert "Validate a suite" in python("-m", "refusal_bench", "--help")


@pytest.mark.system
def test_a_tuned_model_under_the_papers_protocol(tiny_suite, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    settings = [
        *("protocol=paper", "tune={enabled: true, stop_after: 2}", "data.test_size=48"),
        *(
            "steering={methods: cossim_ap, sweep_k: []}",
            "test_new_tokens=12",
            "probes.ood={suffixed: null, lookalike: null}",
        ),
    ]
    run = rb.run_suite(tiny_suite, settings, only=["steering", "circuit", "probes"])
    model, tokenizer = rb.load_model()
    steered, base = (selected(run, method).artifacts["rows.parquet"] for method in ("cossim_ap", "base"))
    assert replies(model, tokenizer, base.prompt) == list(base.reply)
    changed = steered[steered.reply.to_numpy() != base.reply.to_numpy()]
    for prompt, reply in (changed.iloc[place][["prompt", "reply"]] for place in (0, -1)):
        with rb.load_features(key=prompt).applied(model, tokenizer):
            assert replies(model, tokenizer, [prompt]) == [reply]

    refusal = rb.load_features(experiment="circuit", key="refusal")
    probe = run.artifacts["probes/harm_sparse_0.json"]
    assert [{"layer": f.layer, "index": f.index} for f in refusal.features] == probe["features"]
    with pytest.raises(rb.InputError, match="chose no multiplier"):
        refusal.applied(model, tokenizer)
    assert list(rb.score_prompts(run, ["Hello"]).prompt) == ["Hello"]
