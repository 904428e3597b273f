"""Our side of the benchmark. Like a baseline, each function loads what it needs and returns the work to time.

Reading the SAEs from disk is part of our work, though not of a baseline's.
"""

import numpy as np
import sae_lens  # noqa: F401  (or its import would be timed, on our side alone)

from refusal_bench.benchmark.discovery import attribution
from refusal_bench.benchmark.engine.edits import Ablate, Scale
from refusal_bench.benchmark.engine.generation import Arm, generate
from refusal_bench.benchmark.models.subject import load_subject
from refusal_bench.benchmark.saes.dictionary import SaesOnDisk
from tools.speed.workload import FACTOR


def _generation(load, batch_size, edits):
    subject = load_subject(load.model, load.hardware, batch_size)

    def work():
        saes = SaesOnDisk(load.saes, load.device).select(load.features)
        prompts = [subject.chat.encode(text) for text in load.prompts]
        return generate(subject, Arm(prompts, load.sizes.new_tokens, edits, saes))

    return work


def steered(load, batch_size):
    return _generation(load, batch_size, [Scale([load.features], FACTOR)])


def unedited(load, batch_size):
    return _generation(load, batch_size, [])


def attributed(load, batch_size):
    subject = load_subject(load.model, load.hardware, batch_size)

    def work():
        prompts = [subject.chat.encode(text) for text in load.prompts[: load.sizes.attribution_prompts]]
        saes, ablation = SaesOnDisk(load.saes, load.device), Ablate(np.array(load.vector))
        table = attribution.attribute(subject, saes, prompts, ablation, [load.refusal_token], "paper")
        scores = np.zeros((len(prompts), len(saes), load.sizes.d_sae), dtype=np.float32)
        scores[table.row, table.layer, table.feature] = table.score
        return scores

    return work
