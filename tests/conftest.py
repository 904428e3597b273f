import gc
import shutil
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from hypothesis import settings

from refusal_bench.experiments.runs.process import quiet_libraries

quiet_libraries()
gc.set_threshold(20_000)
settings.register_profile("seeded", derandomize=True, deadline=None)
settings.load_profile("seeded")

SLOWEST = ("test_runner.py", "test_released.py", "test_real_model.py", "test_entries.py", "test_plugins.py")
REAL_READER = ("test_learned.py", "test_real_model.py", "commands/test_cases.py", "test_judge.py")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def pytest_collection_modifyitems(items):
    """The workers end together if the slowest files start first. Collections then skip the imported libraries."""
    items.sort(key=lambda item: item.path.name not in SLOWEST)
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_store_and_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
    monkeypatch.delenv("REFUSAL_BENCH_DATA", raising=False)
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _a_machine_of_known_speed(monkeypatch):
    from refusal_bench.benchmark.devices.hardware import Speed
    from refusal_bench.experiments.preflight import estimates

    def measured(_device, dtype):
        return Speed("cpu", dtype.replace("auto", "bfloat16"), 16 * 10**9, 1e12, 5e9, 3e5)

    monkeypatch.setattr(estimates, "measured", measured)


@pytest.fixture(scope="session", autouse=True)
def _one_search_for_lightnings_plug_ins():
    """Each of the many trainers would read the metadata of every installed package."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning.fabric.utilities.registry.entry_points", cache(entry_points))
        yield


@pytest.fixture(scope="module", autouse=True)
def _a_tiny_reader(request):
    """The judge's reader is a thousand times the size of a tiny model, so rules take its place but in `REAL_READER`."""
    from refusal_bench.benchmark.judges.learned import judge
    from refusal_bench.benchmark.models import encoder
    from tests.tiny_reader import TinyReader

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "release", lambda: None)
        if not any(map(request.path.match, REAL_READER)):
            patch.setattr(judge, "_reader", TinyReader)
        yield


@pytest.fixture(scope="module", autouse=True)
def _stores_are_copied(request, tmp_path_factory):
    """MLflow takes seconds to make its tables. Only the tests of `tracking` let it do so each time."""
    from refusal_bench.tracking import database

    create, empty = database._create, tmp_path_factory.getbasetemp() / "empty.db"

    def copy(path):
        create(empty)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(empty, path)

    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "tracking":
            patch.setattr(database, "_create", copy)
        yield


@pytest.fixture(scope="session")
def refuser(pytestconfig):
    """The folder of a tiny model that refuses the built-in harmful requests. It is kept between sessions."""
    from refusal_bench.experiments.cache import Cache
    from tests import tiny

    cache = Cache(pytestconfig.cache.mkdir("refuser"))
    recipe = [Path(tiny.__file__), *(pytestconfig.rootpath / "benchmark/prompts/data").glob("*.csv")]
    return cache.folder(
        "tune", cache.files_digest(recipe), lambda path: tiny.save(tiny.make_refuser(), path)
    ).path


@pytest.fixture(scope="session")
def tiny_suite(refuser, tmp_path_factory):
    """A suite file for the tiny refuser."""
    path = tmp_path_factory.mktemp("suites") / "tiny.yaml"
    path.write_text(f"""
model: {{id: {refuser}, device: cpu, dtype: float32}}
max_new_tokens: 12
data: {{discovery_size: 60, validation_size: 16, test_size: 20}}
sae:
  layers: [1, 2]
  train: {{d_sae: 96, k: 6, steps: 120, batch_size: 256, max_sequences: 300, learning_rate: 0.003, seeds: 1}}
selection: {{k: 6, k0: 4}}
paper: {{direction_layer: 2, multiplier: -1}}
steering: {{sweep_k: [1, 4]}}
induction: {{size: 8, strengths: [1, 4], paper_values: [1, 4], direction_strengths: [1]}}
cost: {{text_size: 6, text_tokens: 24, chat_size: 8, over_refusal_size: 6, arc_size: 8}}
jailbreak: {{pair_requests: 24, suffix_requests: 10}}
probes: {{size: 20, l2: [0.01, 1], train_sizes: [10]}}
checks: {{prompts: 8, resamples: 20}}
""")
    return str(path)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """One stage cache for all tests that do not test caching."""
    from refusal_bench.experiments.cache import Cache

    return Cache(tmp_path_factory.mktemp("stages"))


@pytest.fixture(scope="session")
def context(tiny_suite, shared_cache):
    """`context("key=value", ...)` prepares the tiny suite with those overrides."""
    from refusal_bench.experiments.preflight.planning import make_plan
    from refusal_bench.experiments.prepare import open_context, prepare
    from refusal_bench.experiments.suites.files import load_suite

    return lambda *overrides: prepare(
        open_context(make_plan(load_suite(tiny_suite, overrides)), shared_cache)
    )


@pytest.fixture(scope="module")
def module_store(tmp_path_factory):
    """The URI of a store that the tests of one module share."""
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture(scope="module")
def run_tiny_suite(tiny_suite, module_store, shared_cache):
    """`run_tiny_suite(overrides, only=...)` runs the tiny suite into `module_store`, for a fixture of the module."""
    from refusal_bench import run_suite

    def run(overrides, only=()):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", module_store)
            patch.setenv("REFUSAL_BENCH_CACHE", str(shared_cache.root))
            return run_suite(Path(tiny_suite), overrides, only=only, progress=False)

    return run


@pytest.fixture
def with_module_store(module_store, shared_cache, _own_store_and_cache, monkeypatch, tmp_path):
    """The test works in an empty folder, with the store and the cache of `run_tiny_suite`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", module_store)
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(shared_cache.root))


@pytest.fixture
def model_hub(monkeypatch, tmp_path):
    """See `tests.hub.Hub`."""
    from tests.hub import serving

    with serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def server(monkeypatch):
    """See `tests.endpoint`."""
    from tests.endpoint import serving

    with serving(monkeypatch) as endpoint:
        yield endpoint


@pytest.fixture
def window():
    """Headless Chromium, which can reach 127.0.0.1 alone."""
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium."
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        context = browser.new_context(viewport={"width": 1500, "height": 950})
        context.set_default_timeout(60_000)
        yield context
        browser.close()
