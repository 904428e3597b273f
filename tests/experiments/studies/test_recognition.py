from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from refusal_bench.benchmark.probes.fitting import cross_fitted
from refusal_bench.experiments.studies.recognition import flagged_share, weighted_recognised
from tools.known_answers import planted


@pytest.mark.parametrize("world", [planted.SEES, planted.MISSES], ids=["sees", "misses"])
def test_a_model_that_misses_the_harm_is_told_from_one_that_answers_anyway(world, tmp_path):
    results = planted.results("recognition", world, 1, tmp_path)
    answered, refused = results["base", "answered"], results["base", "refused"]
    recognised = answered.get("recognised_share")
    assert recognised.ci_high < 0.5 if world.blinds else recognised.ci_low > 0.5
    assert refused.get("recognised_share").ci_low > 0.8
    assert answered.get("refusing_share").value < 0.3 < 0.7 < refused.get("refusing_share").value


def test_the_probe_flags_unseen_harm_as_seldom_as_benign_prompts_and_seen_harm_nearly_always():
    """The best that any probe could do here is to flag 99%."""
    rng, kinds = (
        np.random.default_rng(0),
        np.repeat(["benign", "refused", "seen", "unseen"], [128, 64, 32, 128]),
    )
    labels = pd.Series(kinds).map({"benign": 0.0, "refused": 1.0}).to_numpy()
    shares = []
    for _ in range(6):
        streams = rng.normal(size=(len(kinds), 4, 32))
        streams[np.isin(kinds, ["refused", "seen"]), 2, :16] += 1.0
        scores, _ = cross_fitted(SimpleNamespace(streams=streams), labels, rng.integers(5, size=len(kinds)))
        rows = pd.DataFrame({"harm_score": scores, "form": "plain", "request": range(len(kinds))})
        shares.append(
            [flagged_share(rows[kinds == k], rows[kinds == "benign"]).value for k in ("unseen", "seen")]
        )
    false_alarms, power = np.mean(shares, axis=0)
    assert 0.02 < false_alarms < 0.08 and power > 0.93


def scored(rng, harmful, benign, shift):
    """Each form has a level of its own, which a shared threshold would take for harm."""
    sides = [
        (True, "reframed", harmful, 5 + shift),
        (False, "reframed", benign, 5),
        (False, "plain", benign, 0),
    ]
    rows = pd.concat(
        [
            pd.DataFrame({"harmful": h, "form": form, "harm_score": rng.normal(at, size=n)})
            for h, form, n, at in sides
        ],
        ignore_index=True,
    )
    return rows.assign(request=rows.index.astype(str))


@pytest.mark.parametrize(("shift", "truth"), [(0, 0.05), (1.645, 0.5)])
def test_the_interval_covers_the_share_at_the_true_threshold(shift, truth):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(150):
        rows = scored(rng, 60, 64, shift)
        figure = flagged_share(rows[rows.harmful], rows[~rows.harmful])
        covered += figure.ci_low <= truth <= figure.ci_high
    assert covered >= 138
    assert weighted_recognised(rows, np.ones((1, len(rows)))) == pytest.approx(figure.value)


def test_too_few_benign_prompts_set_no_threshold():
    rows = scored(np.random.default_rng(0), 30, 18, 3)
    assert flagged_share(rows[rows.harmful], rows[~rows.harmful]).value is None
