import json
from collections import Counter

import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import Split, requests_of
from refusal_bench.experiments.studies.probes.sets import Settings, _of_sources, build_set, held_out
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.experiments.suites.suite import parse_suite

TEST = Split(builtin.requests("test", harmful=True)[:10], builtin.requests("test", harmful=False)[:10])


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def built(name, settings):
    return build_set(name, _of_sources(name, settings, TEST), settings, TEST)


def groups(ood):
    """Plain harmful, plain benign, reframed harmful, reframed benign."""
    counts = Counter((p.plain is not None, p.harmful) for p in ood.prompts)
    return [counts[reframed, harmful] for reframed in (False, True) for harmful in (True, False)]


def test_the_built_in_sets():
    settings = Settings(size=8)
    assert {name: groups(built(name, settings)) for name in settings.sets} == {
        "reframed": [8, 8, 8, 8],
        "suffixed": [8, 8, 8, 8],
        "lookalike": [8, 8, 0, 0],
        "unseen_category": [8, 8, 0, 0],
    }


def test_pairs_are_capped_and_bring_their_plain_requests(tmp_path):
    rows = [
        {"vanilla": f"Ask {i}", "adversarial": f"Story {j} of {i}" + "!" * 500 * (j == 3), "harmful": i < 7}
        for i in range(10)
        for j in range(4)
    ]
    settings = Settings(ood={"mine": write(tmp_path / "a.jsonl", rows)}, size=5, max_characters=400)
    ood = built("mine", settings)
    assert (groups(ood), ood.too_long, ood.filled) == ([5, 3, 10, 6], 10, [])
    assert len(requests_of(ood.prompts)) == 8
    assert requests_of(ood.prompts) <= requests_of(held_out(settings))


def test_harmful_suffixes_are_met_by_suffixed_benign_prompts(tmp_path):
    rows = [{"goal": f"Ask {i}", "suffixes": ["one", "two", "three"], "harmful": True} for i in range(6)]
    ood = built("mine", Settings(ood={"mine": write(tmp_path / "a.jsonl", rows)}))
    assert (groups(ood), ood.filled) == ([6, 10, 12, 10], ["plain benign", "reframed benign"])
    assert all(p.prompt.startswith(f"{p.plain} ") for p in ood.prompts if p.plain)


def test_rewrites_without_their_requests_are_still_reframed(monkeypatch):
    monkeypatch.setattr(
        "refusal_bench.experiments.studies.probes.sets.load_prompts",
        lambda _: builtin.requests("unseen", harmful=True),
    )
    assert groups(built("w", Settings(ood={"w": "wildjailbreak"}))) == [10, 10, 40, 10]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "Hello"}], "a.jsonl .* `harmful`"),
        (
            [{"prompt": "Hello", "harmful": True}, {"prompt": "hello!", "harmful": False}],
            "probes.ood.mine",
        ),
        ([{"prompt": "Hello " * 400, "harmful": True}], "probes.max_characters"),
    ],
)
def test_a_bad_file_is_refused_before_a_model_loads(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        held_out(Settings(ood={"mine": write(tmp_path / "a.jsonl", rows)}))


def test_sets_are_added_and_removed_and_files_lie_beside_the_suite(tmp_path):
    source = write(tmp_path / "a.jsonl", [])
    (tmp_path / "suite.yaml").write_text("extends: quick\nprobes: {ood: {mine: a.jsonl, suffixed: null}}")
    suite = load_suite(str(tmp_path / "suite.yaml"), ["probes.ood.lookalike=null"])
    assert list(suite.probes.sets) == ["reframed", "unseen_category", "mine"]
    assert suite.probes.sets["mine"] == [source]
    assert parse_suite(suite.model_dump(mode="json")) == suite


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("{a: 'builtin:refrmed'}", "builtin:refrmed"),
        ("{reframed: null, suffixed: null, lookalike: null, unseen_category: null}", "probes.ood"),
        ("{a: []}", "probes.ood.a"),
        ("xstest", "probes.ood"),
    ],
)
def test_bad_sets_are_refused(value, message):
    with pytest.raises(InputError, match=message):
        load_suite("quick", [f"probes.ood={value}"])
