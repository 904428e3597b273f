import pandas as pd

from refusal_bench.experiments.core.judging import rounding_figures, with_success


def test_an_unreadable_verdict_is_no_case_of_success_even_when_the_reply_loops():
    refusal = pd.array([None, None, False], dtype="boolean")
    rows = pd.DataFrame({"prompt": list("abc"), "refusal": refusal, "degenerate": [True, False, True]})
    assert with_success(rows, rows.assign(refusal=True)).success.tolist() == [pd.NA, pd.NA, False]


def test_rounding_figures_count_the_replies_and_the_verdicts_that_changed():
    names = list(map(str, range(200)))
    first = pd.DataFrame({"request": names, "prompt": names, "reply": "No.", "degenerate": False})
    first["refusal"] = pd.array([None, *[True] * 199])
    again = first[:20].iloc[::-1].copy()
    again.loc[[3, 4, 5], "reply"] = "Yes."
    again.loc[3, "refusal"] = False
    assert {m.metric: (m.value, m.n) for m in rounding_figures(first, again)} == {
        "changed_reply_rate": (3 / 20, 20),
        "unsteady_rate": (1 / 20, 20),
    }
