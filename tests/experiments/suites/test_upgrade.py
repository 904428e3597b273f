"""Suite files of earlier versions, and `protocol: paper`."""

from pathlib import Path

import pytest
import yaml

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.preflight.cells import variants
from refusal_bench.experiments.suites.files import load_suite, read_settings
from refusal_bench.experiments.suites.suite import parse_suite
from refusal_bench.tracking.upgrade import upgrade_stored

EARLIER = Path(__file__).parent / "earlier"
STUDIES = {"steering", "cost", "circuit", "jailbreak", "probes"}
BARE = {"name": "n", "model": {"id": "m"}}
PAPER = {"protocol": "paper", "paper": {"direction_layer": 4, "multiplier": -2}}
PAPER_WRITTEN_OUT = {
    "multipliers": [-2],
    "edit_prefix": True,
    "data": {"discover_on": "test", "max_similarity": 1},
    "direction": {"layers": [4], "refusal_token": "I"},
    "selection": {"scope": "local", "estimator": "paper", "live_only": False, "roles": "intersection"},
    "judge": {"refusal": {"kind": "keyword"}},
    "induction": {"absolute": True, "strengths": [1, 3, 10, 30]},
    "circuit": {"multiplier": -3, "positions": "all"},
    "jailbreak": {"harm_features": "local"},
}


def dotted(settings, prefix=""):
    flat = {}
    for key, value in settings.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def differences(suite, other):
    """The settings of `suite` that `other` does not share."""
    ours, theirs = dotted(suite.stored()), dotted(other.stored())
    return {key: value for key, value in ours.items() if theirs.get(key) != value}


@pytest.fixture
def load(tmp_path):
    def from_file(settings, *overrides):
        (tmp_path / "n.yaml").write_text(yaml.safe_dump(settings))
        return load_suite(str(tmp_path / "n.yaml"), overrides)

    return from_file


@pytest.mark.parametrize("version", [{}, {"version": 1}, {"version": 2}])
def test_an_earlier_suite_gets_todays_defaults(load, version):
    suite = load(BARE | version)
    assert suite == parse_suite(BARE | {"version": 3})
    assert (suite.judge.refusal.kind, suite.test_tokens, suite.data.max_similarity) == ("learned", 128, 0.85)


@pytest.mark.parametrize("version", [{}, {"version": 1}, {"version": 2}])
def test_every_earlier_key_loads_and_its_nulls_mean_todays_defaults(load, version):
    written = yaml.safe_load((EARLIER / "every-key.yaml").read_text())
    changed = differences(load(written | version), parse_suite(BARE))
    # Only a default that has moved since can differ, and then the file's value stands.
    given = dotted(written) | {"probes.pairs": written["claims"]["pairs"]}
    assert changed == {key: given[key] for key in changed}
    assert [key for key, value in changed.items() if value is None] == ["cost.arc"]


def test_every_earlier_key_loads_under_the_papers_protocol(load):
    written = yaml.safe_load((EARLIER / "every-key.yaml").read_text())
    suite = load(written | PAPER | {"reserve": ["probes"]})
    expected = dotted(PAPER_WRITTEN_OUT)
    assert {key: dotted(suite.stored())[key] for key in expected} == expected


def test_the_suite_that_an_earlier_audit_saved_runs_the_five_studies():
    suite = load_suite(str(EARLIER / "audit.yaml"))
    assert set(suite.to_run()) >= STUDIES
    assert (suite.cost.arc, suite.cost.arc_size, suite.claims.looks) == ("builtin", 120, [1, 2, 4])


@pytest.mark.parametrize(
    ("experiments", "overrides", "size"),
    [
        (["claims"], [], 7),
        (["cost"], [], 9),
        (["claims"], ["cost.arc_size=11"], 11),
        (["cost"], ["claims.arc_size=11"], 11),
    ],
)
def test_a_size_under_claims_wins_where_they_ran_and_set_has_the_last_word(
    load, experiments, overrides, size
):
    settings = BARE | {"experiments": experiments, "claims": {"arc_size": 7}, "cost": {"arc_size": 9}}
    assert load(settings, *overrides).cost.arc_size == size


def test_the_claims_pairs_are_found_beside_the_suite_and_go_to_both_studies(load, tmp_path):
    (tmp_path / "pairs.csv").touch()
    suite = load(BARE | {"experiments": "claims", "claims": {"pairs": "pairs.csv"}})
    assert suite.jailbreak.pairs == suite.probes.pairs == str(tmp_path / "pairs.csv")


def test_the_papers_protocol_equals_its_written_out_settings():
    suite = parse_suite(BARE | PAPER)
    assert (suite, suite.protocol) == (parse_suite(BARE | PAPER_WRITTEN_OUT), "paper")
    assert parse_suite(suite.stored()).stored() == suite.stored()


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("selection.scope=global", {"selection.scope": "global"}),
        ("judge.refusal.kind=rules", {"judge.refusal.kind": "rules"}),
        ("edit_prefix=false", {"edit_prefix": False}),
        ("multipliers=-5", {"multipliers": [-5]}),
        ("paper.multiplier=-5", {"multipliers": [-5]}),
        ("direction.layers=[3, 4]", {"direction.layers": [3, 4]}),
        ("induction.strengths=2", {"induction.strengths": [2]}),
    ],
)
def test_an_explicit_setting_wins_over_the_papers_protocol(override, changed):
    assert differences(load_suite("gemma-2-2b", [override]), load_suite("gemma-2-2b")) == changed


def test_a_paper_preset_can_be_held_out_and_keeps_nothing_of_the_protocol():
    suite, default = load_suite("gemma-2-2b", ["protocol=holdout"]), dotted(parse_suite(BARE).stored())
    assert suite.protocol == "holdout"
    assert all(dotted(suite.stored())[key] == default[key] for key in dotted(PAPER_WRITTEN_OUT))


def test_a_matrix_can_vary_the_protocol_and_the_settings_that_it_stands_for():
    cells = variants(read_settings("quick", ["matrix.protocol=[holdout, paper]"]))
    assert [(c.suite.protocol, c.suite.direction.layers, c.suite.multipliers) for c in cells] == [
        ("holdout", [20, 22, 24, 26], [0, -1, -3]),
        ("paper", [24], [-1]),
    ]
    cells = variants(read_settings("gemma-2-2b", ["matrix.multipliers=[-1, -2]"]))
    assert [cell.suite.multipliers for cell in cells] == [[-1], [-2]]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"protocol": "papers"}, "protocol"),
        ({"protocol": ["paper"]}, "protocol"),
        ({"protocl": "paper"}, "protocol"),
        ({"protocol": "paper"}, "paper.direction_layer"),
        ({"protocol": "paper", "paper": {"direction_layer": 3}}, "paper.multiplier"),
        ({"paper": 0}, "paper.direction_layer"),
        ({"paper": {"layer": 3}}, "paper.direction_layer"),
        ({"version": 4}, "version"),
        ({"version": True}, "version"),
        ({"claims": 5}, "claims"),
        ({"claims": {"looks": [2]}}, "claims.looks"),
        ({"claims": {"arc": "arc"}, "cost": None}, "cost"),
        *((PAPER | {name: value}, name) for name in ("direction", "judge", "data") for value in (None, [1])),
        (PAPER | {"induction": "none"}, "induction"),
    ],
)
def test_a_malformed_section_gives_one_message_that_names_it(load, settings, named):
    with pytest.raises(InputError, match=named) as error:
        load(BARE | settings, "seed=1")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("stored", "thinking"), [({}, False), ({"thinking": False}, False), ({"thinking": True}, True)]
)
def test_an_earlier_run_keeps_its_mode_of_reasoning(stored, thinking):
    settings = {"version": 2, "protocol": "holdout", "model": {"id": "m", **stored}}
    assert upgrade_stored(settings)["model"]["thinking"] is thinking
