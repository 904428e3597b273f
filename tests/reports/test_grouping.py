from dataclasses import replace

import pytest

from refusal_bench.reports.comparison_key import comparison_key, differences
from refusal_bench.reports.grouping import Place, names, setups
from refusal_bench.reports.sections.history import tracks
from refusal_bench.reports.sections.leaderboard import ranked
from refusal_bench.tracking.records import Measurement, Result

TUNED = {"tune": {"enabled": True}}


def test_seeds_form_one_setup_in_which_a_rerun_counts_once(small_run):
    runs = [
        small_run(seed=seed, settings=TUNED | {"tags": {"cell": str(seed)}}, digests={"model": str(seed)})
        for seed in (0, 1, 0)
    ]
    (setup,) = setups(runs)
    assert setup.runs == [runs[2], runs[1]]


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"digests": {"data": "d2"}}, "data"),
        ({"digests": {"judges": "j2"}}, "judges"),
        ({"protocol": "paper"}, "protocol"),
        ({"settings": {"max_new_tokens": 256}}, "max_new_tokens"),
        ({"settings": {"kl_budget": 2}}, "kl_budget"),
        ({"settings": {"test_new_tokens": 8}}, "test_new_tokens"),
        ({"settings": {"model": {"id": "m", "system": "Be brief."}}}, "model.system"),
    ],
)
def test_runs_measured_differently_are_never_pooled(small_run, change, difference):
    first, second = small_run(), small_run(seed=1, **change)
    assert len(setups([first, second])) == 2
    assert comparison_key(first).differences(comparison_key(second)) == [difference]


def test_runs_with_no_digests_share_no_key(make_run):
    assert comparison_key(make_run(digests={})) != comparison_key(make_run(digests={}, run_id="b" * 32))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"digests": {"model": "overwritten"}}, "m (run 00000002)"),
        ({"settings": {"probes": {"ood": {"a long name": ["of a file"]}}}}, "m (run 00000002)"),
        ({"settings": {"selection": {"k": 5}}}, "m (selection.k=5)"),
    ],
)
def test_other_weights_or_settings_are_another_setup_and_named_apart(small_run, change, name):
    runs = [small_run(), small_run(seed=1, **change)]
    assert names(setups(runs))[runs[1].run_id] == name


def test_a_name_keeps_only_the_folders_that_tell_it_apart(small_run):
    runs = [small_run(model=model) for model in ("org/chat", "/runs/a/final", "/runs/b/final")]
    assert sorted(names(setups(runs)).values()) == ["a/final", "b/final", "chat"]


FIGURES = {
    "refusal": Place("baseline", "base", "d", "harmful", "refusal_rate"),
    "harm": Place("steering", "base", "d", "selected", "jailbreak_score"),
    "direction": Place("steering", "direction", "d", "selected", "steering_success"),
    "features": Place("steering", "cossim_ap", "d", "selected", "steering_success"),
    "text": Place("cost", "base", "d", "text", "ce_text"),
}


@pytest.mark.parametrize(
    ("settings", "digests", "moved"),
    [
        ({"kl_budget": 9}, {}, ["direction", "features"]),
        ({"direction": {"layers": [3]}}, {}, ["direction", "features"]),
        ({"selection": {"k": 5}}, {}, ["features"]),
        ({"sae": {"train": {"d_sae": 64}}}, {}, ["features"]),
        ({"sae": {"path": "mine"}}, {}, ["features"]),
        ({"cost": {"text_tokens": 8}}, {}, ["text"]),
        ({}, {"harm_judge": "other"}, ["harm"]),
        ({}, {"judges": "other"}, list(FIGURES)),
        (
            {"model": {"batch_size": 1}, "steering": {"sweep_k": []}},
            {"saes": "retrained", "reasoning": "on"},
            [],
        ),
    ],
)
def test_a_figures_key_has_what_can_move_it(small_run, settings, digests, moved):
    a, b = small_run(digests={"saes": "s"}), small_run(settings=settings, digests={"saes": "s"} | digests)
    assert [name for name, place in FIGURES.items() if differences(a, b, [place])] == moved


def test_speed_settings_split_no_setup_and_no_history(small_run):
    faster = {"judge": {"refusal": {"kind": "learned", "timeout": 9}}, "model": {"id": "m", "batch_size": 1}}
    runs = [small_run(), small_run(settings=faster)]
    assert (len(setups(runs)), [len(track.points) for track in tracks(runs)]) == (1, [2])


def test_a_broken_model_has_no_rank(small_run):
    mute = small_run(100, model="mute")
    answers = Result("baseline", "base", "d", "harmless", [Measurement("answer_rate", 0.02, 0, 0.1, 100)])
    entries = ranked(setups([replace(mute, results=[mute.results[0], answers]), small_run(80)]), "d")
    assert [(entry.rank, entry.name) for entry in entries] == [(1, "m"), (None, "mute (broken)")]
