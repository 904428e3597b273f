"""A layer at which the last token does not depend on the request."""

import numpy as np
import pytest

from refusal_bench.benchmark.errors import RunError
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.studies import sae_quality
from refusal_bench.tracking.records import Note

BLIND = 1


@pytest.fixture(autouse=True)
def _blind_layer(monkeypatch):
    real = CachedModel.streams

    def streams(cached, prompts):
        x = real(cached, prompts).copy()
        x[:, BLIND] = 1 + 1e-7 * x[:, BLIND] / np.abs(x[:, BLIND]).max()
        return x

    monkeypatch.setattr(CachedModel, "streams", streams)


def test_the_search_leaves_it_out_and_says_so(context):
    ctx = context()
    assert set(ctx.discovery.search.layer) == {0, 2, 3}
    assert Note("no_direction_at_layers", {"layers": str(BLIND)}) in ctx.warnings


@pytest.mark.parametrize(
    ("protocol", "key", "value"),
    [("holdout", "direction.layers", [BLIND]), ("paper", "paper.direction_layer", BLIND)],
)
def test_a_run_that_must_use_it_stops(context, protocol, key, value):
    with pytest.raises(RunError, match=f"layer {BLIND}.* {key}"):
        context(f"protocol={protocol}", f"{key}={value}")


def test_its_sae_has_no_direction_cosine(context):
    results = sae_quality.score(sae_quality.collect(context(), sae_quality.Settings()))
    cosines = [result.get("direction_cosine") for result in results]
    assert [cosine.value is None for cosine in cosines] == [True, False]
    assert "no refusal direction" in cosines[0].reason


def test_choosing_on_fewer_refusals_than_wanted_is_warned_of(context):
    [note] = [n for n in context("selection.choose_on=40").warnings if n.code == "few_refused_to_choose_on"]
    assert note.fields["refused"] <= note.fields["requests"] == 16
    assert not [n for n in context("selection.choose_on=8").warnings if n.code == note.code]
