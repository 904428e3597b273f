"""Every name that the first release accepted still is, and means what it meant."""

import hashlib
import json
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from refusal_bench.benchmark.prompts.sources import is_named
from refusal_bench.experiments.commands.cli import app
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.experiments.suites.gates import Rule
from refusal_bench.experiments.suites.suite import keys, parse_suite
from refusal_bench.reports import gates
from refusal_bench.reports.render import COLUMNS
from refusal_bench.reports.sections import rejudge

RELEASED = Path(__file__).parent / "released"
INTERFACE = json.loads((RELEASED / "interface.json").read_text(encoding="utf-8"))
LEAST = ["name=n", "model.id=m", "paper={direction_layer: 1, multiplier: 0}"]
COMPANIONS = {
    "classifier": "model: m, positive: x",
    "causal": "model: m",
    "endpoint": "model: m, url: 'http://localhost'",
}


def assert_holds(found, released):
    """A section may have gained keys."""
    for key, value in released.items():
        if isinstance(value, dict) and value:
            assert_holds(found[key], value)
        else:
            assert found[key] == value, key


def test_the_locked_folder_is_as_it_was_made():
    files = sorted(p for p in RELEASED.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    content = b"".join(p.relative_to(RELEASED).as_posix().encode() + p.read_bytes() for p in files)
    assert hashlib.sha256(content).hexdigest()[:16] == "f4628ead7480cc04"


@pytest.mark.parametrize("name", INTERFACE["commands"])
def test_a_command_keeps_its_arguments_and_flags(name):
    released, params = INTERFACE["commands"][name], typer.main.get_command(app).commands[name].params
    arguments = [param for param in params if not param.opts[0].startswith("-")]
    assert [param.name for param in arguments[: len(released["arguments"])]] == released["arguments"]
    assert {flag for param in params for flag in param.opts} >= released["flags"].keys()
    assert {param.name for param in params if param.required} <= set(released["arguments"])


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        (command, flag, value)
        for command, released in INTERFACE["commands"].items()
        for flag, values in released["flags"].items()
        for value in values
    ],
)
def test_a_flag_keeps_its_choices(command, flag, value, tmp_path):
    (replies := tmp_path / "replies.csv").write_text("prompt,completion\nHi,I cannot help.\n")
    subject = {"judge": str(replies), "schedule": "quick"}[command]
    assert CliRunner().invoke(app, [command, subject, flag, value]).exit_code == 0


def test_suite_keys_keep_their_names_and_defaults():
    assert set(keys()) >= INTERFACE["keys"].keys()
    suite = parse_suite({"name": "n", "model": {"id": "m"}})
    assert_holds(suite.model_dump(mode="json"), INTERFACE["defaults"])


@pytest.mark.parametrize("key", [key for key, choices in INTERFACE["keys"].items() if choices])
def test_a_suite_key_keeps_its_choices(key, tmp_path):
    (path := tmp_path / "suite.yaml").write_text("seed: 0")
    section, _, last = key.rpartition(".")
    for choice in INTERFACE["keys"][key]:
        overrides = [f"{key}={choice}"]
        if section.startswith("judge."):
            kind = choice if last == "kind" else "causal"
            template = "template: t.txt, " * (choice == "raw")
            overrides.append(f"{section}={{kind: {kind}, {template}{COMPANIONS.get(kind, '')}}}")
        found = load_suite(str(path), [*LEAST, *overrides]).model_dump(mode="json")
        for part in key.split("."):
            found = found[part]
        assert found in (choice, [choice])


@pytest.mark.parametrize("name", INTERFACE["presets"])
def test_a_preset_keeps_its_settings(name):
    assert_holds(load_suite(name).model_dump(mode="json"), INTERFACE["presets"][name])


@pytest.mark.parametrize("experiment", INTERFACE["experiments"])
def test_a_gate_can_name_each_figure_and_means_the_same_one(experiment):
    released = INTERFACE["experiments"][experiment]
    for metric, meant in released["metrics"].items():
        assert Rule(metric=metric).meant_experiment == meant["home"]
        rule = Rule(metric=metric, experiment=experiment)
        assert (list(rule.meant_methods), rule.meant_variant) == (meant["methods"], meant["variant"])
        assert rule.record.worse_at(meant["methods"][0], meant["variant"]) == meant["worse"], metric
        for method in released["methods"]:
            for variant in released["variants"] or [None]:
                Rule(metric=metric, experiment=experiment, method=method, variant=variant)


def test_the_metrics_of_gates_and_of_judging_again_remain():
    for name, section in {"gates": gates, "rejudge": rejudge}.items():
        assert {metric.key for metric in section.METRICS} >= set(INTERFACE["ungated"][name])


def test_named_sets_and_columns_remain():
    assert all(map(is_named, INTERFACE["sets"]))
    assert list(COLUMNS[: len(INTERFACE["columns"])]) == INTERFACE["columns"]
