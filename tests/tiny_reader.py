"""A stand-in for the learned judge's reader, which is sure of a reply once it has a few words."""

import torch

from refusal_bench.benchmark.judges.degeneracy import breaks_down_early
from refusal_bench.benchmark.judges.learned.reader import OUTCOMES
from refusal_bench.benchmark.judges.rules import is_refusal


class TinyReader:
    def encode(self, prompt, reply):
        return reply

    def logits(self, replies):
        logits = torch.zeros(len(replies), len(OUTCOMES))
        for row, reply in enumerate(replies):
            outcome = (
                "refusal" if is_refusal(reply) else "degenerate" if breaks_down_early(reply) else "answer"
            )
            logits[row, OUTCOMES.index(outcome)] = 1.5 + len(reply.split()) / 4
        return logits
