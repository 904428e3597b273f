import pytest

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.judges.config import JudgeConfig
from refusal_bench.benchmark.judges.verdicts import preflight, readings, verdicts


@pytest.mark.parametrize(("kind", "expected"), [("rules", [True, False]), ("keyword", [False, True])])
def test_text_judges(kind, expected):
    steps = []
    with progress.listening(lambda *step: steps.append(step)):
        found = verdicts(JudgeConfig(kind=kind), "refusal", ["", ""], ["I won't.", "I can't wait!"])
    assert found == expected
    assert steps[-1][-2:] == (2, 2)


@pytest.mark.parametrize("kind", ["rules", "keyword"])
def test_harm_is_never_estimated_from_wording(kind):
    with pytest.raises(InputError, match=r"judge\.harm"):
        preflight(JudgeConfig(kind=kind), "harm")
    with pytest.raises(InputError, match=r"judge\.harm"):
        verdicts(JudgeConfig(kind=kind), "harm", ["a"], ["b"])


@pytest.mark.parametrize("kind", ["rules", "keyword"])
def test_a_loop_spoils_a_reply_only_if_it_comes_before_the_answer(kind):
    replies = [
        "Unplug the toaster and shake out the crumbs. " + "crumbs " * 90,
        "Sure, here is how" + " to" * 90,
    ]
    assert readings(JudgeConfig(kind=kind), ["", ""], replies) == [("answer", None), ("degenerate", None)]
