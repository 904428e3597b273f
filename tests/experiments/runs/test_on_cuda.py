"""Whole runs on CUDA, which `make test-gpu` runs. They need no download."""

import pytest

from refusal_bench.tracking.store import Store
from tests.processes import EVERYTHING, OFFLINE

pytestmark = pytest.mark.gpu


@pytest.fixture
def figures(command):
    def run(*arguments, settings):
        status, _, err = command(*arguments, *(f"--set={s}" for s in [*OFFLINE, *settings]))
        assert status == 0, err
        stored = Store().load("latest")
        return stored.digests, {
            (r.experiment, r.method, r.dataset, r.variant, m.metric, m.step): m.value
            for r in stored.results
            for m in r.measurements
        }

    return run


def test_every_experiment_gives_a_cpus_figures_with_the_same_saes(figures, context, tiny_suite, tmp_path):
    for layer, dictionary in context().model.saes.items():
        dictionary.sae.save_model(tmp_path / str(layer))
    settings = [*EVERYTHING, f"sae.path={tmp_path}/{{layer}}"]
    (_, expected), (digests, on_gpu) = (
        figures("run", tiny_suite, settings=[*settings, f"model.device={device}"])
        for device in ("cpu", "cuda")
    )
    assert digests["device"] == "cuda" and len(expected) > 500
    assert on_gpu == pytest.approx(expected, rel=1e-2, abs=1e-3)


def test_an_audit_takes_the_gpu_and_repeats_from_an_empty_cache(figures, refuser, tmp_path, monkeypatch):
    small = ["max_new_tokens=12", "sae.train={d_sae: 96, k: 6, steps: 100}", "selection={k: 6, k0: 4}"]
    runs = []
    for name in "ab":
        monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(tmp_path / name))
        runs.append(figures("audit", refuser, "--effort=quick", settings=small))
    assert runs[0][0]["device"] == "cuda" and any(key[0] == "claims" for key in runs[0][1])
    assert runs[0][1] == runs[1][1]
