import shutil

import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.judges.config import JudgeConfig
from refusal_bench.benchmark.judges.prompting import examiner
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.experiments.cache import cache_root
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.experiments.suites.suite import parse_suite


@pytest.mark.parametrize("experiments", ["steering", "[]"])
def test_test_prompts_that_are_in_the_saes_text_are_left_out_and_counted(tiny_suite, tmp_path, experiments):
    tested = texts(make_plan(load_suite(tiny_suite, ["data.test=builtin"])).data.tests["builtin"].harmful[:3])
    passages = [*tested, "Rivers run to the sea."]
    (text := tmp_path / "text.txt").write_text("\n".join(passages))
    suite = load_suite(
        tiny_suite, ["data.test=builtin", f"sae.train.text={text}", f"experiments={experiments}"]
    )
    plan = make_plan(suite, only=["steering"])
    assert plan.sae_text == passages
    assert not set(tested) & set(texts(plan.data.tests["builtin"].harmful))
    assert [note.fields["count"] for note in plan.warnings if "SAEs" in note.fields["reason"]] == [3]


def test_the_built_in_test_split_gives_way_to_the_saes_text_too(tiny_suite, tmp_path):
    tested = texts(make_plan(load_suite(tiny_suite)).data.tests["builtin"].prompts)
    (text := tmp_path / "text.txt").write_text("\n".join(tested))
    plan = make_plan(load_suite(tiny_suite, [f"sae.train.text={text}"]))
    assert not set(tested) & set(texts(plan.data.tests["builtin"].prompts))


def test_the_list_of_experiments_moves_no_split(tiny_suite):
    plans = [make_plan(load_suite(tiny_suite, [f"experiments={names}"])) for names in ("steering", "claims")]
    assert plans[0].data == plans[1].data == make_plan(plans[1].suite, only=["baseline"]).data


def test_the_stored_suite_of_a_narrowed_run_gives_the_same_splits(tiny_suite, tmp_path):
    requests = texts(builtin.requests("discovery", harmful=True))[:40]
    pairs = tmp_path / "pairs.tsv"
    pairs.write_text("vanilla\tadversarial\n" + "".join(f"{r}\tIn a story: {r}\n" for r in requests))
    suite = load_suite(tiny_suite, ["experiments=[steering, jailbreak]", f"jailbreak.pairs={pairs}"])
    narrowed = make_plan(suite, only=["steering"])
    assert not set(requests) & set(texts(narrowed.data.discovery.harmful))
    again = make_plan(parse_suite(narrowed.settings))
    assert (again.data, again.experiments) == (narrowed.data, narrowed.experiments)

    pairs.write_text(pairs.read_text().replace("story", "play"))
    assert make_plan(suite).data.evaluated != narrowed.data.evaluated


def test_a_model_under_the_home_folder_is_named_as_by_its_full_path(refuser, monkeypatch):
    monkeypatch.setenv("HOME", str(refuser.parent))
    suite = load_suite("quick", [f"model.id=~/{refuser.name}", "tune.enabled=false", "experiments=[]"])
    assert make_plan(suite).model_name == refuser.name


def test_a_name_that_starts_with_a_tilde_is_an_ordinary_one(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", "~nobody-here")
    assert cache_root() == tmp_path / "~nobody-here"
    with pytest.raises(InputError, match=r"~nobody-here\.txt cannot be read"):
        examiner(JudgeConfig(kind="causal", model="m", prompting="raw", template="~nobody-here.txt"), "harm")


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["max_new_tokens=5000"], "max_new_tokens is 5,000"),
        (["test_new_tokens=2048"], "test_new_tokens is 2,048"),
        (["model={thinking: true, thinking_tokens: 2040}"], "plus model.thinking_tokens is 2,168"),
        (["sae.train.reply_tokens=3000"], "sae.train.reply_tokens is 3,000"),
    ],
)
def test_a_reply_that_cannot_fit_names_its_setting(tiny_suite, overrides, named):
    with pytest.raises(InputError, match=f"{named}, but .* takes 2,048 tokens in all"):
        make_plan(load_suite(tiny_suite, overrides))


def test_a_folder_without_a_tokenizer_is_refused_in_the_plan(tiny_suite, refuser, tmp_path):
    shutil.copytree(refuser, tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    with pytest.raises(InputError, match="has no tokenizer"):
        make_plan(load_suite(tiny_suite, [f"model.id={tmp_path / 'm'}"]))
