import pytest

from refusal_bench.benchmark.discovery import direction
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.experiments.studies.sae_quality import main_layers
from refusal_bench.experiments.suites.plan import placed
from refusal_bench.experiments.suites.settings import SaeSettings

SPARSE_RELEASE = {"release": "llama-3.1-8b-instruct-andyrdt", "id": "resid_post_layer_{layer}_trainer_1"}


@pytest.mark.parametrize(
    ("settings", "depth", "found", "expected"),
    [
        ({}, 30, 20, [14, 17, 20, 23]),
        ({"count": 1}, 30, 20, [20]),
        ({}, 30, 1, [0, 1, 2, 4]),
        ({}, 16, 14, [10, 12, 13, 14]),
        ({"count": 8}, 3, 1, [0, 1, 2]),
        ({"layers": [5]}, 30, 20, [5]),
        (SPARSE_RELEASE, 32, 12, [3, 7, 11, 15]),
    ],
)
def test_saes_lie_around_the_direction(settings, depth, found, expected):
    assert placed(SaeSettings(**settings), depth, found).layers == expected


@pytest.mark.parametrize(
    ("count", "harm", "expected"),
    [(1, 9, [20]), (2, 9, [9, 20]), (3, 17, [16, 17, 20]), (6, 9, [6, 9, 14, 17, 20, 23])],
)
def test_a_third_of_them_lie_where_harm_is_read(count, harm, expected):
    assert placed(SaeSettings(count=count), 30, 20, harm).layers == expected


def test_only_folders_that_exist_are_chosen_among(tmp_path):
    settings = SaeSettings(path=f"{tmp_path}/{{layer}}", count=2)
    with pytest.raises(InputError, match="gives no SAEs"):
        placed(settings, 10, 6)
    for layer in (0, 3, 7):
        (tmp_path / str(layer)).mkdir()
    assert placed(settings, 10, 6).layers == [3, 7]


@pytest.mark.parametrize("depth", [4, 16, 28, 80])
def test_closing_in_finds_a_single_peak_wherever_it_lies(depth):
    layers = direction.middle_layers(depth)
    for peak in layers:
        tried, due = set(), direction.evenly_spaced(layers, 5)
        while due:
            tried |= set(due)
            due = direction.closing_in(layers, tried, min(tried, key=lambda layer: abs(layer - peak)))
        assert peak in tried and len(tried) <= 13


def searched(success, depth):
    layers, tried = direction.middle_layers(depth), {}
    due = direction.evenly_spaced(layers, 5)
    while due:
        tried |= {layer: success.get(layer, 0.0) for layer in due}
        due = direction.next_layers(layers, tried, tried)
    return tried


def test_a_narrow_early_peak_does_not_hide_a_higher_one():
    """Granite's shape: of the first five layers tried, the early spike is the best."""
    tried = searched({12: 0.6, 18: 0.3, 19: 0.5, 20: 0.7, 21: 0.9, 22: 0.6, 23: 0.3}, 28)
    assert direction.ranked(tried)[0] == 21 and len(tried) < len(direction.middle_layers(28))


@pytest.mark.parametrize("depth", [16, 28, 80])
def test_one_strong_layer_among_weak_ones_is_found_wherever_it_lies(depth):
    layers = direction.middle_layers(depth)
    weak = {layer: 0.3 / (1 + abs(layer - layers[2])) for layer in layers}
    for strong in layers:
        assert direction.ranked(searched(weak | {strong: 0.9}, depth))[0] == strong


def test_a_stray_refusal_feature_does_not_make_its_layer_one_of_refusal():
    layers = [6] + [18] * 5 + [21] * 14
    assert main_layers([Feature(layer, index) for index, layer in enumerate(layers)]) == {18, 21}
