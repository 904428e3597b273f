from types import SimpleNamespace

from refusal_bench.benchmark import progress


def test_progress_is_of_the_whole_run_and_time_left_follows_the_pace(monkeypatch):
    clock, shares = SimpleNamespace(monotonic=lambda: 1), []
    monkeypatch.setattr(progress, "time", clock)
    meter = progress.Meter(1000)
    with progress.listening(lambda _, done, total: shares.append(done / total)), progress.metered(meter):
        meter.begin_part(400)
        progress.worked(200)
        clock.monotonic = lambda: 11
        assert progress.seconds_left() == 40
        meter.begin_part(600)  # the first part took half of its estimate
        progress.worked(200)
        progress.worked(5000)
    assert shares[:2] == [0.2, 0.5] and 0.99 < shares[2] < 1
