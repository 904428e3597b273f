"""Three processes under Lightning's DDP, against one."""

import io

import numpy as np
import pandas as pd
import pytest
import torch

from refusal_bench.benchmark.discovery.attribution import attribute
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import Ablate, Scale
from refusal_bench.benchmark.engine.intervention import Intervention
from refusal_bench.benchmark.features import Feature
from tests import processes, tiny

RANKS, COUNTS = 3, (1, 2, 7)
ABLATION = Ablate(np.random.default_rng(0).normal(size=tiny.D_MODEL))


def readings(count):
    subject, saes = tiny.make_subject(batch_size=16), tiny.make_saes()
    prompts = [subject.chat.encode(prompt) for prompt in (tiny.PROMPTS * 2)[:count]]
    edits = [Scale([(Feature(1, row),) for row in range(count)], -9.0)]
    return (
        tiny.generate(subject, saes, prompts, edits, 6),
        readouts.first_logits(subject, saes, prompts, edits),
        readouts.token_streams(subject, prompts, [1, 2]),
        attribute(subject, saes, prompts, ABLATION, [77], "patching"),
    )


def rows_read_here(count):
    subject, seen = tiny.make_subject(batch_size=1), []

    def note(_subject, batch, _hooks):
        seen.extend(batch.rows)
        return batch.rows

    values = Intervention(subject, {}, [], note).run([subject.chat.encode("Hi")] * count)
    assert values == list(range(count))
    return seen


def take_part(_rank):
    found = {count: readings(count) for count in COUNTS}, [rows_read_here(count) for count in COUNTS]
    torch.save(found, packed := io.BytesIO())
    return packed.getvalue()


@pytest.fixture(scope="module")
def shared():
    """Where there is an accelerator, autograd does not survive a fork."""
    start = "forkserver" if torch.accelerator.is_available() else "fork"
    packed = processes.together(take_part, RANKS, start)
    return [torch.load(io.BytesIO(content), weights_only=False) for content in packed]


@pytest.mark.parametrize("count", COUNTS)
def test_every_rank_gets_the_rows_of_one_process(shared, count):
    replies, logits, streams, scores = readings(count)
    for by_count, _ in shared:
        found = by_count[count]
        assert found[0] == replies
        torch.testing.assert_close(found[1:3], (logits, streams))
        pd.testing.assert_frame_equal(found[3], scores, atol=1e-5)


def test_each_prompt_is_read_once_and_no_rank_idles_while_there_are_prompts_for_it(shared):
    by_rank = [seen for _, seen in shared]
    for count, seen in zip(COUNTS, zip(*by_rank, strict=True), strict=True):
        assert sorted(row for rows in seen for row in rows) == list(range(count))
        assert sum(map(bool, seen)) == min(count, RANKS)
