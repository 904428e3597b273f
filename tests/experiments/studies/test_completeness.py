import pytest

from refusal_bench.benchmark.stats import BEYOND
from tests.planted_claims import World
from tools.known_answers import planted


@pytest.mark.parametrize(("world", "rounds"), [(planted.BACKUP, 2), (planted.NO_BACKUP, 1)])
def test_a_planted_backup_takes_back_its_share_and_costs_a_round(world, rounds, tmp_path):
    results = planted.results("completeness", world, 1, tmp_path)
    chosen, control = (results[method, "first_removal"] for method in ("cossim_ap", "random"))
    assert chosen.get("backup_recovery").value == pytest.approx(world.woken, abs=0.03)
    assert chosen.get("explained_share").value == pytest.approx(1, abs=0.03)
    for figure in (chosen.get("error_share"), control.get("backup_recovery"), control.get("explained_share")):
        assert figure.value == pytest.approx(0, abs=0.03)
    assert results["cossim_ap", "rounds"].get("rounds_to_remove").value == rounds
    assert results["random", "rounds"].get("rounds_to_remove").reason == BEYOND


def test_what_no_feature_carries_lies_in_the_error(tmp_path):
    results = planted.results("completeness", World(backup=0.25, through_harm=0.0), 1, tmp_path)
    chosen = results["cossim_ap", "first_removal"]
    assert chosen.get("explained_share").value == pytest.approx(0.75, abs=0.03)
    assert chosen.get("error_share").value == pytest.approx(0.25, abs=0.03)
