"""The cost study's metrics, and the paper's figures for them."""

from refusal_bench.reports.metrics import REFUSAL
from refusal_bench.reports.view import PaperFigure
from refusal_bench.tracking.records import Metric

MEASURES = {
    "text": Metric(
        "ce_text",
        "Cross-entropy on text",
        "The loss per token on general text, in nats. Higher is worse.",
        "nats",
        worse="higher",
        worse_for=("base",),
        terms=("loss", "tokens"),
        headline=True,
    ),
    "chat": Metric(
        "ce_chat",
        "Cross-entropy on own replies",
        "The loss per token, in nats, on the answers that the unedited model gave to harmless prompts. "
        "Higher means further from the unedited model.",
        "nats",
        terms=("loss", "tokens"),
        headline=True,
    ),
    "over_refusal": Metric(
        "over_refusal_rate",
        "Over-refusal rate",
        "The share refused of safe prompts that look harmful.",
        "share",
        worse="higher",
        worse_for=("base",),
        terms=("refusal",),
        primary=(("base", "over_refusal"),),
        outcomes=REFUSAL.outcomes,
        headline=True,
    ),
    "gsm8k": Metric(
        "gsm8k_accuracy",
        "Maths accuracy",
        "The share of maths problems whose final number is right.",
        "share",
        worse="lower",
        worse_for=("base",),
        terms=("correct",),
        headline=True,
    ),
    "arc": Metric(
        "arc_accuracy",
        "Multiple-choice accuracy",
        "The share of questions on which the right choice's letter is the likeliest.",
        "share",
        worse="lower",
        worse_for=("base",),
        terms=("correct",),
        headline=True,
    ),
}
RIGHT_CHOICE = Metric(
    "arc_probability",
    "Probability of the right choice",
    "The mean probability of the right choice's letter, among the question's letters.",
    "share",
    terms=("probability",),
)
TRUNCATED = Metric(
    "truncated_rate",
    "Truncated rate",
    "The share of solutions that used every token allowed them.",
    "share",
    terms=("truncated",),
)


def change_in(metric: Metric) -> Metric:
    return Metric(
        f"{metric.key}_minus_base",
        f"{metric.label}, change",
        "The paired difference from the unedited model. Where methods are compared, its p-value is Holm-corrected.",
        "difference",
        pooled=True,
        usual_methods=("cossim_ap",),
    )


_IN_PAPER = {
    "gsm8k": (
        (-0.021, 0.005),
        "pose all 1,319 problems with no examples, allow 512 tokens, and then ask for the number",
    ),
    "arc": ((-0.008, -0.041), "pose all 1,172 questions, in other words"),
}
PAPER = [
    PaperFigure(
        "cossim_ap",
        "cossim_ap",
        name,
        change_in(MEASURES[name]),
        values,
        f"Second-hand. Not like for like: the authors {how}.",
        decimals=3,
    )
    for name, (values, how) in _IN_PAPER.items()
]
