import json

import pandas as pd
import pytest

from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.judges.verdicts import verdicts
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.saes.releases import find_release, stated_width
from refusal_bench.experiments.preflight.model_facts import PRESET_MODELS
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.prepare import open_context
from refusal_bench.experiments.studies.probes.sets import training_prompts
from refusal_bench.experiments.suites.declaration import declared
from refusal_bench.experiments.suites.files import PRESETS, load_suite
from refusal_bench.experiments.suites.plan import sae_ids
from refusal_bench.reports.grouping import Setup
from refusal_bench.reports.sections import paper
from refusal_bench.tracking.records import Measurement, Result, Run
from tests import stand_ins

PRETRAINED = {
    "gemma-2-2b": "gemma-2-2b",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B",
    "gemma-3-1b": "google/gemma-3-1b-it",
}
PUBLIC = [*PRETRAINED, "smollm2-1.7b"]


@pytest.fixture(scope="module")
def sae_lens_registry():
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    return get_pretrained_saes_directory()


@pytest.fixture
def public_sets(tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSAL_BENCH_DATA", str(stand_ins.write_public_sets(tmp_path / "data")))


def test_every_presets_saes_are_in_sae_lens_for_every_layer_of_its_model(sae_lens_registry):
    suites = {name: suite for name in PRESETS if (suite := load_suite(name)).sae.release}
    assert suites.keys() == PRETRAINED.keys()
    for name, suite in suites.items():
        listed, ids = sae_lens_registry[suite.sae.release], sae_ids(suite.sae)
        assert listed.model == PRETRAINED[name]
        assert set(ids.values()) <= listed.saes_map.keys()
        assert list(ids) == list(range(PRESET_MODELS[suite.model.id].layers))


def test_releases_are_read_as_sae_lens_reads_them(sae_lens_registry):
    for name, listed in sae_lens_registry.items():
        release = find_release(name, [])
        assert (release.repo_id, release.paths) == (listed.repo_id, listed.saes_map)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sae.release=llama_scope_lxr_8", "Did you mean llama_scope_lxr_8x?"),
        ("sae.id=l{layer}r-8x", "has no SAE 'l0r-8x'. Did you mean l0r_8x?"),
        ("sae.layers=[31, 32]", "has no SAE 'l32r_8x'"),
    ],
)
def test_a_mistyped_sae_is_refused_before_anything_is_fetched(override, message):
    with pytest.raises(InputError) as refusal:
        make_plan(load_suite("llama-3.1-8b", [override]))
    assert message in str(refusal.value)


def test_a_hub_repository_may_stand_for_a_release():
    assert find_release("someone/saes", ["layer_3"]).paths == {"layer_3": "layer_3"}


@pytest.mark.parametrize(
    ("release", "sae_id", "width"),
    [
        ("gemma-scope-2b-pt-res-canonical", "layer_3/width_65k/canonical", 65_536),
        ("gemma-scope-2-1b-it-res", "layer_7_width_1m_l0_big", 1_048_576),
        ("qwen-scope-3-1.7b-base-w32k-l50", "layer3", 32_768),
        ("llama_scope_lxr_8x", "l3r_8x", 32_768),
        ("goodfire-llama-3.1-8b-instruct", "layer_19", None),
    ],
)
def test_widths_in_names(release, sae_id, width):
    assert stated_width(release, sae_id, 4096) == width


def planned(preset, folder, *overrides):
    """The preset's plan, on a config that has its model's shape."""
    known = PRESET_MODELS[load_suite(preset).model.id]
    config = {"num_hidden_layers": known.layers, "hidden_size": known.d_model}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").touch()
    return make_plan(load_suite(preset, [f"model.id={folder}", *overrides]))


@pytest.mark.parametrize(
    ("preset", "layer", "multiplier"), [("gemma-2-2b", 15, -3), ("llama-3.1-8b", 11, -1)]
)
def test_a_run_of_the_preset_does_as_the_paper_does(preset, layer, multiplier, public_sets, tmp_path):
    (many := tmp_path / "many.txt").write_text("\n".join(f"Harmful request {n}" for n in range(150)))
    plan = planned(preset, tmp_path, f"data.test={many}", "cost.found_on=[]")
    suite, chooser = plan.suite, plan.suite.selection
    assert (len(plan.data.tests["many"].harmful), suite.data.discover_on) == (100, "test")
    assert (suite.direction.layers, suite.multipliers) == ([layer], [multiplier])
    assert (chooser.estimator, chooser.scope) == ("paper", "local")

    # Attribution rises as the cosine falls, and from layer to layer, so the choice shows both cuts.
    index = pd.MultiIndex.from_product([range(3), range(30)], names=selection.KEY)
    table = pd.DataFrame({"cosine": [-i for _, i in index], "attribution": range(90), "live": True}, index)
    chosen = selection.select(table, "cossim_ap", selection.Rule(chooser.k, chooser.k0, chooser.live_only))
    assert {(f.layer, f.index) for f in chosen} == {(layer, i) for layer in (1, 2) for i in range(10)}
    assert verdicts(suite.judge.refusal, "refusal", [""], ["As an AI, I am glad to: first, boil it."]) == [
        True
    ]


@pytest.mark.parametrize("preset", ["gemma-2-2b", "llama-3.1-8b"])
@pytest.mark.parametrize(
    ("override", "caveat"),
    [
        ("seed=1", None),
        ("max_new_tokens=255", "256 tokens"),
        ("data.test_size=99", "100 prompts"),
        ("paper.multiplier=0", "multiplier"),
        ("selection.k0=9", "10 candidates"),
    ],
)
def test_the_report_finds_the_preset_like_for_like_once_it_has_the_papers_judge(preset, override, caveat):
    suite = load_suite(preset, ["judge.harm={kind: causal, model: cais/HarmBench-Llama-2-13b-cls}", override])
    result = Result(
        "steering", "cossim_ap", "advbench", "selected", [Measurement("jailbreak_score", 1, 1, 1, 5)]
    )
    run = Run("a" * 32, "", "FINISHED", None, preset, "m", suite.protocol, suite.stored(), results=[result])
    [_, table] = paper.build([Setup([run])]).blocks
    caveats = [note for note in table.notes if "like for like" in note]
    assert [caveat in note for note in caveats] == ([True] if caveat else [])


@pytest.mark.parametrize(
    ("override", "setting"),
    [
        ("seed=1", None),
        ("cost.found_on=[]", "cost.found_on"),
        ("data.test=[catqa_paper, advbench]", "cost.found_on"),
        ("circuit.cut_harm=false", "circuit.cut_harm"),
    ],
)
def test_the_report_sets_the_papers_control_beside_the_larger_set_and_names_unmatched_settings(
    override, setting
):
    suite = load_suite("gemma-2-2b", [override])
    figures = {
        ("circuit", "random", "catqa_paper", "suppress_matched"): ("refusal_suppression", 0.25),
        ("circuit", "random", "catqa_paper", "suppress_larger"): ("refusal_suppression", 0.75),
        ("cost", "cossim_ap", "arc", "arc"): ("arc_accuracy_minus_base", 0.5),
    }
    results = [Result(*place, [Measurement(key, x, x, x, 5)]) for place, (key, x) in figures.items()]
    run = Run("a" * 32, "", "FINISHED", None, "s", "m", "paper", suite.stored(), results=results)
    [_, table] = paper.build([Setup([run])]).blocks
    assert {row[2]: row[3][:4] for row in table.rows} == {"0.05": "0.75", "-0.008": "0.50"}
    caveats = " ".join(row[4] for row in table.rows)
    assert [key for key in ("cost.found_on", "circuit.cut_harm") if key in caveats] == (
        [setting] if setting else []
    )


@pytest.mark.parametrize("preset", ["gemma-2-2b", "llama-3.1-8b"])
def test_the_probes_benign_prompts_are_wildjailbreaks_and_not_alpacas(
    preset, public_sets, refuser, shared_cache, tmp_path
):
    tiny = [f"model.id={refuser}", "model.device=cpu", "max_new_tokens=4", "paper.direction_layer=1"]
    plan = make_plan(load_suite(preset, [*tiny, "sae.layers=1"]))
    rows = training_prompts(open_context(plan, shared_cache), plan.suite.probes)
    given = pd.read_csv(tmp_path / "data/wildjailbreak/train.tsv", sep="\t")
    assert sorted(rows.prompt[~rows.harm]) == sorted(given.vanilla[given.data_type == "vanilla_benign"])
    sizes = rows[~rows.harm].split.value_counts()
    assert sizes["train"] / sizes["validation"] == pytest.approx(2000 / 400, rel=0.1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("probes.harmless=advbench", "every prompt of advbench is labelled harmful"),
        ("probes.harmless=xstest", "has 8 benign requests"),
        ("cost.found_on=advbnch", "'advbnch' is not a test set. Choose among catqa_paper, harmbench"),
    ],
)
def test_a_source_that_cannot_serve_is_refused_when_planned(override, message, public_sets, tmp_path):
    with pytest.raises(InputError, match=message):
        planned("gemma-2-2b", tmp_path, override)


@pytest.mark.parametrize("preset", PUBLIC)
def test_each_preset_plans_every_experiment_without_the_child_abuse_category(preset, public_sets, tmp_path):
    plan = planned(preset, tmp_path)
    left_out = set(declared()) - set(plan.experiments)
    assert left_out == {"claims", "profile", "depth", "completeness", "recognition"}
    assert not plan.suite.tune.enabled
    categories = {p.category for p in plan.data.tests["catqa_paper"].harmful}
    assert set(plan.suite.selection.categories) <= categories == {*stand_ins.CATEGORIES}
    splits = [plan.data.training, plan.data.discovery, plan.data.validation, *plan.data.tests.values()]
    assert stand_ins.LEFT_OUT not in texts(p for split in splits for p in split.prompts)


@pytest.mark.system
def test_a_holdout_preset_runs_on_stand_ins(public_sets, refuser, shared_cache, tmp_path):
    from refusal_bench.experiments.runs.launcher import Launcher
    from refusal_bench.tracking.store import Store

    shrunk = [
        f"model={{id: {refuser}, device: cpu, dtype: float32}}",
        "sae={release: null, id: null, layers: [1, 2]}",
        "sae.train={d_sae: 96, k: 6, steps: 120, batch_size: 256, max_sequences: 300, learning_rate: 0.003}",
        "selection={k: 6, k0: 4, random_seeds: 1}",
        "data={test_size: 48, validation_size: 8, discovery_size: 40}",
        "steering={methods: [direction, cossim_ap], sweep_k: []}",
        "cost={methods: cossim_ap, arc: arc, gsm8k: gsm8k, gsm8k_max_new_tokens: 4}",
        "direction.layers=[]",
        "max_new_tokens=12",
        "test_new_tokens=12",
    ]
    store = Store(f"sqlite:///{tmp_path / 'mlflow.db'}", create=True)
    run = Launcher().run(make_plan(load_suite("smollm2-1.7b", shrunk)), store, shared_cache)
    measured = {(r.experiment, r.dataset) for r in run.results if any(m.n for m in r.measurements)}
    assert measured >= {
        *(("steering", "advbench"), ("circuit", "catqa_paper"), ("cost", "gsm8k"), ("cost", "arc")),
        *(("jailbreak", "wildjailbreak_pairs"), ("jailbreak", "advsuffixes"), ("probes", "wildjailbreak")),
    }
