"""`python -m tools.judge` refits the learned judge and overwrites its head.safetensors."""

import logging

import torch
from safetensors.torch import save

from refusal_bench.benchmark.judges.learned import HEAD
from tools.judge import corpus, fit

logging.basicConfig(format="%(message)s")
log = logging.getLogger("tools.judge")
log.setLevel(logging.INFO)
torch.set_num_threads(1)
HEAD.write_bytes(save(fit.fit(corpus.examples()).state_dict()))
log.info("Wrote %s.", HEAD)
