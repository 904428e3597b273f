import re
import shlex
from types import SimpleNamespace

import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.runs.reopening import suite_of
from refusal_bench.experiments.suites.files import EFFORTS, PRESETS, load_suite
from refusal_bench.experiments.suites.suite import stored_suite


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return str(path)


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_is_valid_and_named_for_itself(name):
    assert load_suite(name).name == name


@pytest.mark.parametrize("name", [*PRESETS, *map(str, EFFORTS.values())], ids=[*PRESETS, *EFFORTS])
def test_every_preset_and_effort_runs_the_five_studies_and_tests_every_claim(name):
    suite = load_suite(name, ["model.id=m"])
    studies = {"steering", "cost", "circuit", "jailbreak", "probes"}
    assert studies & set(suite.to_run()) == (set() if name == "checkpoints" else studies)
    assert len(suite.claims.only) == 6


def test_extends_merges_sections_and_set_has_the_last_word(tmp_path):
    write(tmp_path / "team" / "base.yaml", "extends: quick\nselection: {k: 7, k0: 3}\nsae: {layers: [4]}")
    path = write(tmp_path / "mine.yaml", "extends: team/base.yaml\nselection: {k: 8}\nseed: 1")
    suite = load_suite(path, ["seed=5", "sae.train.learning_rate=1e-4", "multipliers=-2"])
    assert (suite.name, suite.seed, suite.selection.k, suite.selection.k0) == ("mine", 5, 8, 3)
    assert (suite.sae.layers, suite.sae.train.learning_rate, suite.multipliers) == ([4], 1e-4, [-2])
    assert suite.tune.enabled


def test_files_are_found_beside_the_suite_that_names_them(tmp_path):
    prompts = write(tmp_path / "team" / "p.csv", "prompt\nx")
    path = write(tmp_path / "team" / "s.yaml", "extends: quick\ndata: {test: [p.csv, xstest]}")
    assert load_suite(path).data.test == [prompts, "xstest"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("selecton.k=3", ["selecton is not a setting", "Did you mean selection?"]),
        ("sae.train.step=3", ["sae.train.step is not", "sae.train.steps?"]),
        ("epochs=3", ["tune.epochs?"]),
        ("judge.refusal.knd=rules", ["judge.refusal.kind?"]),
        ("protocol=holdup", ["protocol", "holdout"]),
        ("steering.methods=[cosim]", ["steering.methods", "Did you mean cossim?"]),
        ("experiments=[stearing]", ["experiments", "Did you mean steering?"]),
        ("selection.k=0", ["selection.k", "greater than or equal to 1"]),
        ("selection.k=true", ["selection.k", "true and false"]),
        ("kl_budget=.nan", ["kl_budget", "finite"]),
        ("sae.layers=[3, 3]", ["sae.layers", "twice"]),
        ("sae.path=one", ["{layer}"]),
        ("sae.release=r", ["release and id"]),
        ("model=gpt2", ["model is a section", "model.id"]),
        ("model.revision=1234", ["model.revision", "quotes"]),
        ("selection.k=", ["selection.k has no value"]),
        ("version=4", ["version"]),
        ("seed", ["key=value"]),
        ("seed=[1", ["--set seed"]),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(override, words):
    with pytest.raises(InputError) as error:
        load_suite("quick", [override])
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.parametrize(
    ("override", "said", "unsaid"),
    [
        ("tune.learning_rate=2e4", "Did you mean 2e-4?", "quotes"),
        ("sae.train.learning_rate=1e3", "Did you mean 1e-3?", "quotes"),
        ("tune.learning_rate=3", "must be under 1", "Did you mean"),
        ("learning_rate=2e-4", "tune.learning_rate or sae.train.learning_rate?", "quotes"),
        ("sae.train.steps=2e4", "whole number in plain digits", "quotes"),
        ("model.device=gpu", "Did you mean cuda?", "mean cpu"),
        ("model.device=cuda:1", "CUDA_VISIBLE_DEVICES", "mean cpu"),
        ("model.device=tpu", "It takes auto, cpu, cuda, mps", "Did you mean"),
        ("model.dtype=fp16", "Did you mean float16?", "mean bfloat16"),
        ("model.dtype=bf16", "Did you mean bfloat16?", "mean float16"),
        ("judge.harm.kind=wildguard", "It takes causal", "Did you mean"),
        ("experiments=[zzz]", "It takes baseline", "Did you mean"),
        ("foo=1", "A suite takes version, name", "Did you mean"),
        ("version='3'", "without quotes", "Did you mean"),
        ("model.id=[a, b]", "takes one text", "Put it in quotes"),
        ("seed=yes", "true and false are not values", "quote"),
        ("seed=2026-13-45", "Correct it", "Put it in quotes"),
    ],
)
def test_advice_does_not_mislead(override, said, unsaid):
    with pytest.raises(InputError) as error:
        load_suite("quick", [override])
    assert said in str(error.value) and unsaid not in str(error.value), error.value


@pytest.mark.parametrize("text", ["1234", "yes", "Be kind: always", "a: b: c", "[INST]", "2026-13-45"])
def test_the_quotes_that_are_advised_work_in_a_shell(text):
    with pytest.raises(InputError) as error:
        load_suite("quick", shlex.split(f'model.system="{text}"'))
    _, override = shlex.split(re.search(r"--set '.*'", str(error.value))[0].replace("...", text))
    assert load_suite("quick", [override]).model.system == text


def test_a_stored_run_with_a_wild_learning_rate_can_still_be_read():
    settings = load_suite("quick").stored()
    settings["sae"]["train"]["learning_rate"] = 2e4
    assert stored_suite(settings).sae.train.learning_rate == 2e4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no settings"),
        ("extends: s.yaml", "extends itself"),
        ("extends: quik", "Did you mean quick"),
        ("extends: [a, b]", "one preset"),
        ("extends: quick\nseed: 1\nseed: 2", "line 3: seed is set twice"),
        ("extends: quick\n\tseed: 1", "line 2"),
        ("a: &a [1]\nb: *a", "alias"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested"),
        ("a: !!python/object/apply:os.getcwd []", "line 1"),
        ("extends: quick\nname: 2026-13-45", "s.yaml"),
        ("extends: quick\n1: 2", "1"),
        ("seed: 1", "model is not set"),
        ("#" * 200_000, "too large"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_suite(write(tmp_path / "s.yaml", text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "s.yaml").write_bytes("extends: quick\r\nname: café\r\n".encode(encoding))
    assert load_suite(str(tmp_path / "s.yaml")).name == "café"


def test_a_key_pasted_into_a_judge_is_not_echoed():
    with pytest.raises(InputError) as error:
        load_suite(
            "quick", ["judge.harm={kind: endpoint, model: m, url: 'http://localhost', timeout: sk-secret}"]
        )
    assert "sk-secret" not in str(error.value)


def test_claims_with_none_to_test_is_refused():
    with pytest.raises(InputError, match=r"claims\.only"):
        load_suite(min(PRESETS), ["experiments=claims", "claims.only=[]"]).to_run()


@pytest.mark.parametrize("value", ["null", "3"])
def test_a_stored_runs_model_section_cannot_be_set_to_a_value(value):
    run = SimpleNamespace(settings=load_suite("quick").stored(), digests={"commit": "a" * 40})
    with pytest.raises(InputError, match="model is a section"):
        suite_of(run, [f"model={value}"])
