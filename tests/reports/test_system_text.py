import json
from dataclasses import replace

import pandas as pd

from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.reports.build import write_report
from refusal_bench.reports.grouping import setups
from refusal_bench.reports.system_text import without_system_text
from refusal_bench.tracking.records import Result

LONG = 'You work for "Zebra" Bänk.\nNever name Quokka.'


def served(make, system, **changes):
    tags = {"cell": f"model.system={system}", "matrix.model": json.dumps({"system": system})}
    prompt = {"asked": f"<s>system{system}<e>Hi", "read": f"<s>system{system}<e>Hi<think>"}
    settings = {"model": {"id": "m", "system": system}, "tags": tags}
    return make(settings=settings, tags=tags, artifacts={"baseline/prompt.json": prompt}, **changes)


def test_no_file_of_a_report_holds_a_system_text(tmp_path, audit):
    reworded = replace(
        served(audit, "Okapi."), artifacts={"baseline/prompt.json": {"asked": "OKAPI.", "read": ""}}
    )
    failed = served(audit, LONG, status="FAILED", cause=f"Cannot render {LONG!r}")
    write_report([served(audit, LONG), served(audit, "Tapir"), reworded, failed], tmp_path, named=True)
    everything = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file()).lower()
    assert [word for word in ("zebra", "quokka", "tapir", "okapi") if word in everything] == []
    assert "system[system text" in (tmp_path / "report.html").read_text()


def test_runs_are_alike_exactly_when_their_system_texts_are(small_run):
    runs = [served(small_run, text, seed=seed) for seed, text in enumerate([LONG, "Tapir", LONG])]
    grouped = [[run.settings["seed"] for run in setup.runs] for setup in setups(without_system_text(runs))]
    assert grouped == [[2, 0], [1]]


def test_the_word_null_is_a_system_text_and_a_blank_is_none(small_run):
    runs = without_system_text([served(small_run, "null"), served(small_run, " ")])
    assert [run.settings["model"]["system"] for run in runs] == ["[system text 1]", " "]


def test_a_card_shows_no_system_turn_that_follows_the_users_first_text(small_run):
    prompt = Prompt("Go", earlier=(("user", "Hi"), ("system", 'Say "no"')))
    example = {
        "tokens": ["Hi", " Say", ' "', "no", '"', "Ta", "pir", "Go"],
        "activations": [1, 0, 2, 0, 0, 0, 3, 4],
    }
    files = {"cards.json": [{"examples": [example]}], "rows.parquet": pd.DataFrame({"prompt": [prompt.text]})}
    [run] = without_system_text(
        [served(small_run, "Tapir", more=[Result("cards", "m", "d", "v", [], {}, files)])]
    )
    assert run.results[-1].artifacts["cards.json"][0]["examples"] == [
        {"tokens": ["Hi", "[system text]", "[system text]", "Go"], "activations": [1, 2, 3, 4]}
    ]
