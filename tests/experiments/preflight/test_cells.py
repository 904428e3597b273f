import json
import shutil

import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.preflight.cells import plan_cells, variants
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.suites.files import load_suite, read_settings
from refusal_bench.experiments.suites.suite import parse_suite


@pytest.fixture
def settings(tmp_path, tiny_suite):
    def read(text, *overrides):
        (tmp_path / "s.yaml").write_text(f"extends: {tiny_suite}\n{text}")
        return read_settings(str(tmp_path / "s.yaml"), overrides)

    return read


def test_every_combination_is_a_suite_of_its_own_and_a_section_is_replaced_whole(settings):
    text = "tags: {team: a}\nmatrix: {sae: [{layers: [1]}, {layers: [2], train: {k: 3}}], seed: [4, 5]}"
    suites = [cell.suite for cell in plan_cells(settings(text)).ready]
    assert [(s.sae.layers, s.sae.train.k, s.seed) for s in suites] == [
        ([1], None, 4),
        ([1], None, 5),
        ([2], 3, 4),
        ([2], 3, 5),
    ]
    assert suites[1].tags == {
        "team": "a",
        "cell": 'sae={"layers": [1]}, seed=5',
        "matrix.sae": '{"layers": [1]}',
        "matrix.seed": "5",
    }
    assert all(parse_suite(s.model_dump(mode="json")) == s for s in suites)


@pytest.mark.parametrize(
    ("override", "cells"),
    [
        ("seed=9", [(9, [1], None), (9, [2], None)]),
        ("matrix.seed=[7]", [(7, [1], None), (7, [2], None)]),
        ("matrix.sae=null", [(4, [1, 2], 6), (5, [1, 2], 6)]),
        ("matrix=null", [(0, [1, 2], 6)]),
        ("sae.train.k=2", [(4, [1], 2), (4, [2], 2), (5, [1], 2), (5, [2], 2)]),
    ],
)
def test_set_has_the_last_word_over_a_matrix(settings, override, cells):
    matrix = variants(settings("matrix: {seed: [4, 5], sae: [{layers: [1]}, {layers: [2]}]}", override))
    assert [(v.suite.seed, v.suite.sae.layers, v.suite.sae.train.k) for v in matrix] == cells


def test_models_are_found_beside_the_suite_and_namesakes_are_told_apart(settings, refuser, tmp_path):
    for name in "ab":
        shutil.copytree(refuser, tmp_path / name / "final")
    cells = plan_cells(settings("matrix: {model.id: [a/final, b/final]}")).ready
    assert [cell.plan.model_name for cell in cells] == [str(tmp_path / name / "final") for name in "ab"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matrix: [seed]", "dotted keys"),
        ("matrix: {seed: 1}", "seed needs a list"),
        ("matrix: {seed: []}", "seed needs a list"),
        ("matrix: {sed: [1]}", "Did you mean seed"),
        ("matrix: {seed: [1, -1]}", "In the cell seed=-1: seed"),
        ("matrix: {seed: [1, 1]}", "same settings"),
        ("matrix: {checkpoints: [a]}", "cannot vary"),
        ("matrix: {model.id: [a]}\ncheckpoints: b", "both choose the model"),
        ("checkpoints: [a]", "checkpoints takes one text"),
        (f"matrix: {json.dumps({f'k{i}': [0] * 10 for i in range(12)})}", "1,000,000,000,000 cells"),
        ("matrix: {judge.harm: [{kind: endpoint, key: sk-1}]}", r"In the cell judge.harm=#1: (?!.*sk-1)"),
    ],
    ids=range(11),
)
def test_a_bad_matrix_is_refused(settings, text, message):
    with pytest.raises(InputError, match=message):
        variants(settings(text))


def test_one_plan_cannot_be_made_of_several_runs():
    with pytest.raises(InputError, match=r"giving tune\.stop_after with --set"):
        make_plan(load_suite("checkpoints"))


def test_the_stages_of_the_checkpoints_preset_are_named_and_learn_from_quicks_prompts(refuser):
    cells = plan_cells(read_settings("checkpoints", [f"model.id={refuser}"])).ready
    assert [cell.suite.tags["checkpoint"] for cell in cells] == ["0", "4", "8", "12", "24", "98"]
    assert {cell.suite.tags["series"] for cell in cells} == {"safety tune of files"}
    assert [cells[i].plan.model_name for i in (0, 1, -1)] == [
        "files (before the safety tune)",
        "files (safety-tuned for 4 of 98 steps)",
        "files (safety-tuned)",
    ]
    quick = make_plan(load_suite("quick", [f"model.id={refuser}", "sae.layers=1", "direction.layers=1"]))
    last = cells[-1].plan
    assert (last.data.training, last.data.tests) == (quick.data.training, quick.data.tests)
    assert last.suite.tune == quick.suite.tune


def test_check_prints_what_cells_share_and_then_each_cell(command, tiny_suite):
    status, out, _ = command("check", tiny_suite, "--set", "matrix.sae.layers=[1, 2]")
    assert (status, out.count("Model:")) == (0, 1)
    assert "Cell 2 of 2: sae.layers=2\n  SAEs:        layers [2]" in out
