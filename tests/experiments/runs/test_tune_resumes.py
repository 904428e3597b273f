"""A safety tune that is killed, with its checkpoint in the stage cache."""

from datetime import timedelta

import pytest

from refusal_bench.benchmark import progress
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.cache_pruning import entries
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.prepare import open_context
from refusal_bench.experiments.suites.files import load_suite


def test_it_resumes_unless_fresh_and_leaves_no_checkpoint(tiny_suite, tmp_path, monkeypatch):
    monkeypatch.setattr("refusal_bench.benchmark.models.tune._CHECKPOINT_INTERVAL", timedelta(0))
    monkeypatch.setattr("refusal_bench.experiments.prepare.model.TUNE_REPLY_TOKENS", 3)
    plan = make_plan(load_suite(tiny_suite, ["tune={enabled: true, stop_after: 5}", "data.max_similarity=1"]))

    def tune(root, killed_at=None, fresh=False):
        steps = []

        def listen(stages, done, total):
            if stages == ("safety tune",) and total == 5:
                steps.append(done)
            if killed_at in steps:
                raise KeyboardInterrupt

        with progress.listening(listen):
            return steps, open_context(plan, Cache(root, fresh=fresh)).model.weights.digest

    def kill(root):
        with pytest.raises(KeyboardInterrupt):
            tune(root, 4)
        assert [(e.stage, e.size > 0) for e in entries(root) if not e.whole] == [("tune", True)]

    kill(tmp_path / "a")
    kill(tmp_path / "b")
    resumed, fresh = tune(tmp_path / "a"), tune(tmp_path / "b", fresh=True)
    assert (resumed[0], fresh[0]) == ([4, 5], [1, 2, 3, 4, 5])
    assert resumed[1] == fresh[1]
    assert not list(tmp_path.glob("*/tune/*.resume"))
