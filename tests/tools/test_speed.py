"""The benchmark's sides do the same work, and its search and its checks can tell when they do not."""

import pytest
import torch

from tests import tiny
from tests.devices import DEVICES
from tools.speed.agreement import agreement
from tools.speed.agreement import outputs as outputs_of
from tools.speed.limit import products_of
from tools.speed.measuring import climb
from tools.speed.preparation import prepare
from tools.speed.study import record
from tools.speed.workload import Sizes

SIZES = Sizes(
    prompts=7, new_tokens=5, attribution_prompts=3, d_sae=64, l0=8, features=4, edited_layers=range(1, 3)
)
SUITE = """
model: {{id: {model}, device: {device}, dtype: float32}}
data: {{discovery_size: 12, validation_size: 6}}
sae: {{layers: [1], train: {{max_sequences: 24, d_sae: 64, steps: 20}}}}
direction: {{layers: [2]}}
steering: {{methods: [direction, cossim_ap, random], sweep_k: []}}
"""


@pytest.fixture(scope="module", params=DEVICES)
def outputs(tmp_path_factory, refuser, request):
    folder = tmp_path_factory.mktemp("speed")
    load = prepare(tiny.save(tiny.make_subject(), folder / "model"), folder, SIZES, request.param)
    (folder / "suite.yaml").write_text(SUITE.format(model=refuser, device=request.param))
    study = record(folder / "suite.yaml", folder, 6)
    return outputs_of(load, study)


def test_every_baseline_gives_our_output(outputs):
    figures, problems = agreement(outputs)
    assert problems == []
    assert figures["same_replies"] == {"recipe": 1, "sae_lens": 1, "generate": 1, "study_generate": 1}
    assert figures["attribution_error"] < 1e-3


def test_sides_that_do_other_work_are_caught(outputs):
    def problems(**changed):
        return " ".join(agreement(outputs | changed)[1])

    assert "equal recipe's" in problems(recipe=outputs["generate"])
    assert "equal study_generate's" in problems(study=[[0]] * len(outputs["study"]))
    assert "Attribution differs" in problems(attributed=1.1 * outputs["attributed"])
    assert "The edit changes only 0%" in problems(**dict.fromkeys(["steered", "recipe"], outputs["unedited"]))


@pytest.mark.parametrize(("fastest", "tried"), [(16, {16, 8}), (4, {16, 8, 4, 2}), (1, {16, 8, 4, 2, 1})])
def test_the_search_ends_beside_the_fastest_batch_size(fastest, tried):
    assert set(climb(lambda size: abs(size - fastest), 16)) == tried


def test_the_limit_counts_each_product_that_a_pass_makes():
    model = tiny.make_subject().model
    calls = products_of(model, lambda: model(torch.ones(2, 3, dtype=torch.long)))
    weights = sum(w.numel() for name, w in model.named_parameters() if w.dim() == 2 and "embed" not in name)
    assert sum(rows * module.weight.numel() for module, rows in calls) == 6 * weights
