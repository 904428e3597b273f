import pytest

from refusal_bench.reports.grouping import comparison_key, gate_obstacles, names, setups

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
        ({"settings": {"max_new_tokens": 256}}, "reply length"),
        ({"settings": {"kl_budget": 2}}, "KL budget"),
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


@pytest.mark.parametrize(
    ("changes", "obstacles"),
    [
        ({"digests": {"data": "other"}, "settings": {"kl_budget": 9, "max_new_tokens": 9}}, []),
        ({"digests": {"judges": "other", "instruments": "other"}}, ["judges", "instruments"]),
        ({"protocol": "paper", "digests": {"instruments": "other"}}, ["protocol"]),
    ],
)
def test_gates_compare_across_prompts_and_budgets_but_not_across_judges(small_run, changes, obstacles):
    assert gate_obstacles(small_run(), small_run(**changes)) == obstacles
