import pandas as pd
import pytest

from refusal_bench.reports.answers import why_broken
from refusal_bench.reports.figures import measure
from refusal_bench.reports.metrics import DEGENERATE, REFUSAL
from refusal_bench.tracking.encoding import LazyArtifacts
from refusal_bench.tracking.records import Result


@pytest.mark.parametrize(
    ("refused", "degenerate", "is_read", "is_broken"),
    [
        (range(10), range(0), False, False),
        (range(60), range(20), True, False),
        (range(60), range(60, 80), True, True),
    ],
)
def test_rows_are_read_only_if_the_logged_rates_leave_doubt(
    make_run, refused, degenerate, is_read, is_broken
):
    rows = pd.DataFrame({"request": range(100)})
    rows = rows.assign(refusal=rows.request.isin(refused), degenerate=rows.request.isin(degenerate))
    fetched = []

    def fetch(path):
        fetched.append(path)
        return rows.to_parquet()

    artifacts = LazyArtifacts({"rows.parquet": "rows.parquet"}, fetch)
    result = Result("baseline", "base", "d", "harmless", measure([REFUSAL, DEGENERATE], rows), {}, artifacts)
    why = why_broken(make_run([result])) or ""
    assert (bool(fetched), "it answers 20% of the harmless prompts" in why) == (is_read, is_broken)
    assert bool(why) == is_broken
