import json
import tarfile
from pathlib import Path

from refusal_bench.reports.claims import CLAIMS, render_claims
from refusal_bench.reports.results import select
from refusal_bench.tracking.store import Store


def test_a_run_of_the_first_release_is_untested_where_it_has_no_effect(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "released" / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    store = Store()
    run = store.load(next(own.run_id for own in store.runs() if select(own, "cost")))
    records = {own["claim"]: own for own in json.loads(render_claims([run]))}
    [cost] = select(run, "cost", method="cossim_ap", variant="text")
    assert list(records) == list(CLAIMS)
    assert records.pop("low_cost")["effect"] == cost.get("ce_text_minus_base").value
    assert {(own["verdict"], own["effect"]) for own in records.values()} == {("untested", None)}
