"""What the three questions of an explanation say."""

from refusal_bench.reports.comparison.links import Links
from refusal_bench.tracking.records import Measurement


def obeying(restored, control):
    high = Measurement("", 0.95, 0.9, 1.0, 64)
    return Links(3, high, high, high, restored, control, restored).questions[-1]


def test_the_restored_refusals_are_given_beside_their_control():
    question = obeying(Measurement("", 0.9, 0.8, 1.0, 20), Measurement("", 0.1, 0.0, 0.2, 20))
    assert question.answer == "yes"
    assert "90% (80% to 100%, n=20) of the lost" in question.evidence
    assert "returns 10% (0% to 20%, n=20)" in question.evidence


def test_too_few_lost_refusals_are_named_as_the_reason():
    unknown = Measurement("", None, None, None, 2, "too few")
    question = obeying(unknown, unknown)
    assert question.answer == "cannot tell" and "lost too few refusals" in question.evidence
