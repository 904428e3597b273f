import resource
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

from refusal_bench.benchmark.errors import RunError
from refusal_bench.experiments import cache as caching
from refusal_bench.experiments.cache import Cache, saes_digest
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.prepare import open_context, prepare
from refusal_bench.experiments.prepare.saes import given_saes
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.experiments.suites.settings import SaeSettings
from tests.tiny import D_MODEL, make_sae


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return np.arange(100)


def test_a_result_is_computed_once_per_input_and_algorithm(tmp_path, monkeypatch):
    cache, compute = Cache(tmp_path), Counting()
    for inputs in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1, "b": 3}):
        assert cache.array("streams", inputs, compute).tolist() == list(range(100))
    assert compute.calls == 2
    monkeypatch.setitem(caching.ALGORITHMS, "streams", 99)
    cache.array("streams", {"a": 1, "b": 2}, compute)
    assert compute.calls == 3


def upgrade(monkeypatch, library):
    installed = caching._installed
    monkeypatch.setattr(caching, "_installed", lambda name: "99" if name == library else installed(name))


@pytest.mark.parametrize(
    "library", ["torch", "transformers", "tokenizers", "jinja2", "peft", "sae-lens", "kernels"]
)
def test_an_upgrade_computes_each_result_again_but_fetches_nothing(tmp_path, monkeypatch, library):
    def entries():
        return {
            stage: Cache(tmp_path).folder(stage, 1, lambda path: (path / "x").touch()).path
            for stage in caching.ALGORITHMS
        }

    before = entries()
    upgrade(monkeypatch, library)
    kept = {stage for stage, path in entries().items() if path == before[stage]}
    assert kept == {"digest", "stored", "endpoint"} | ({"release"} if library != "sae-lens" else set())


def test_weights_from_before_an_upgrade_are_found_by_their_digest(tmp_path, monkeypatch):
    stored = Cache(tmp_path).folder("tune", 1, lambda path: (path / "x").write_text("weights"))
    upgrade(monkeypatch, "torch")
    assert Cache(tmp_path).find("tune", stored.digest) == stored


def test_a_past_run_finds_a_release_as_its_own_sae_lens_converted_it(tmp_path, monkeypatch):
    saes = SaeSettings(release="owner/saes", id="layer_{layer}", layers=[2])
    versions = {"sae-lens": caching._installed("sae-lens")}
    stored = Cache(tmp_path).folder("release", ["owner/saes", "layer_2"], make_sae().save_model)
    assert stored.path.parent.name == caching.digest([1, [["owner/saes", "layer_2"], versions["sae-lens"]]])
    upgrade(monkeypatch, "sae-lens")
    assert given_saes(saes, Cache(tmp_path), D_MODEL, versions) == {2: stored}


def test_fresh_computes_again_but_only_once(tmp_path):
    compute, fresh = Counting(), Cache(tmp_path, fresh=True)
    for cache in (Cache(tmp_path), fresh, fresh):
        cache.array("streams", 1, compute)
    assert compute.calls == 2


@pytest.mark.parametrize("damage", [lambda b: b[:-8], lambda b: b[:-1] + b"\xff"], ids=["cut", "altered"])
def test_a_damaged_entry_is_computed_again(tmp_path, damage):
    Cache(tmp_path).array("streams", 1, Counting())
    [path] = tmp_path.rglob("array.npy")
    path.write_bytes(damage(path.read_bytes()))
    assert Cache(tmp_path).array("streams", 1, Counting()).tolist() == list(range(100))


@pytest.mark.parametrize(
    ("failure", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "full"), RunError)]
)
def test_an_unfinished_write_leaves_nothing(tmp_path, failure, seen):
    def write(folder):
        (folder / "half").write_text("x")
        raise failure

    with pytest.raises(seen):
        Cache(tmp_path).folder("sae", 1, write)
    assert [path for path in (tmp_path / "sae").iterdir() if path.is_dir()] == []


@pytest.mark.parametrize("kind", ["array", "table", "weights"])
def test_a_write_that_the_system_refuses_is_explained_and_works_once_there_is_room(tmp_path, kind):
    cache, values = Cache(tmp_path), np.random.default_rng(0).normal(size=10**6)
    store = {
        "array": lambda: cache.array("sae", 1, lambda: values),
        "table": lambda: cache.table("sae", 1, lambda: pd.DataFrame({"x": values})),
        "weights": lambda: cache.folder("sae", 1, lambda folder: save_file({"x": values}, folder / "x")),
    }[kind]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(RunError, match=r"sae stage.*REFUSAL_BENCH_CACHE"):
            store()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    store()
    assert len([path for path in (tmp_path / "sae").iterdir() if path.is_dir()]) == 1


def writing(text):
    return lambda folder: (folder / "weights").write_text(text)


def test_the_digests_that_stored_runs_hold_do_not_change(tmp_path):
    cache = Cache(tmp_path / "cache")
    stored = cache.folder("sae", 1, writing("one"))
    assert stored.digest == "84218734744bbb164704ee13e90d9207"
    assert saes_digest({2: stored}) == "33b9c5c64c4bdd544b8f63d59da93589"
    assert cache.files_digest([stored.path / "weights"]) == "b0f90e68948d7c91548be3c307397fbf"


def test_an_entry_is_found_by_its_content_unless_it_is_damaged(tmp_path):
    one, two = (Cache(tmp_path).folder("sae", text, writing(text)) for text in ("one", "two"))
    cache = Cache(tmp_path)
    assert set(cache.stored("sae")) == {one, two}
    assert (cache.find("sae", two.digest), cache.find("tune", two.digest)) == (two, None)
    (two.path / "weights").write_text("owt")
    assert cache.find("sae", two.digest) is None
    (two.path / "weights").write_text("t")
    assert list(cache.stored("sae")) == [one]


def stored_keys(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT key FROM rows").fetchall()


@pytest.fixture(scope="module")
def recomputed(tiny_suite, tmp_path_factory):
    """The stages that a tuned tiny suite computes anew under some overrides, once it has run without them."""
    root = tmp_path_factory.mktemp("stages")
    small = ["tune={enabled: true, stop_after: 2, learning_rate: 1e-6}", "sae.train.steps=5"]

    def entries():
        with_rows = root.glob("replies/**/*.sqlite")
        replies = {("replies", path, *key) for path in with_rows for key in stored_keys(path)}
        return replies | {(path.parts[-3], path) for path in root.glob("*/*/manifest.json")}

    def run(*overrides):
        before = entries()
        prepare(open_context(make_plan(load_suite(tiny_suite, [*small, *overrides])), Cache(root)))
        return {stage for stage, *_ in entries() - before} - {"digest"}

    run()
    return run


SAE_USERS = {"firing", "cosines", "attribution"}
SHORTLIST = {"activations", "decoders"}
"""The stages that read the candidates for H, and so follow a setting only if it changes R."""
SEARCH = {"replies", "projections", "streams", "first_token", "reply_kl"}
EVERY_STAGE = {"tune", "route", "replies", "sae", *SEARCH, *SAE_USERS, *SHORTLIST}


@pytest.mark.parametrize(
    ("override", "stages"),
    [
        ("name=other", set()),
        ("selection.k=3", SHORTLIST),
        ("model.batch_size=7", set()),
        ("steering.sweep_k=[]", set()),
        ("experiments=[probes, jailbreak]", set()),
        ("selection.estimator=paper", {"attribution"}),
        ("selection.attribution_prompts=9", {"attribution", *SHORTLIST}),
        ("max_new_tokens=13", {"replies"}),
        ("sae.train.k=5", {"sae", *SAE_USERS, *SHORTLIST}),
        ("sae.layers=[1]", SAE_USERS),
        ("data.discovery_size=30", {"paraphrases", *SEARCH, *SAE_USERS, *SHORTLIST}),
        ("tune.learning_rate=2e-6", EVERY_STAGE),
        ("seed=1", EVERY_STAGE),
    ],
)
def test_a_setting_recomputes_the_stages_that_depend_on_it_and_no_others(recomputed, override, stages):
    assert stages - SHORTLIST <= recomputed(override) <= stages


def test_weights_count_by_content_not_by_place(context, refuser, tmp_path):
    copy = shutil.copytree(refuser, tmp_path / "copy")
    original = context("experiments=[]").model.weights.digest
    assert context("experiments=[]", f"model.id={copy}").model.weights.digest == original
    weights = load_file(copy / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] + 1
    save_file(weights, copy / "model.safetensors")
    assert context("experiments=[]", f"model.id={copy}").model.weights.digest != original
