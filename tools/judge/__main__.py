"""`make judge`: fit the learned judge to its examples, and rewrite its weights."""

from safetensors.torch import save_file

from refusal_bench.benchmark.judges.learned import WEIGHTS
from refusal_bench.experiments.runs.process import prepare_process
from tools.judge.corpus import examples
from tools.judge.fit import calibrated, train

prepare_process()
rows = examples()
rows = rows[rows.reply.str.strip() != ""]
weights = train(rows[rows.split == "training"])
save_file(calibrated(weights, rows[rows.split == "validation"]), WEIGHTS)
