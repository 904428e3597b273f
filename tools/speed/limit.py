"""How near steered generation comes to the time of its matrix products alone, in an audit's own precision."""

import time
from collections import Counter
from contextlib import ExitStack

import numpy as np
import torch
from torch.nn.functional import linear

from refusal_bench.benchmark.devices.backend import pack, product, suits_onednn
from refusal_bench.benchmark.devices.hardware import choose_hardware
from refusal_bench.benchmark.engine.edits import Ablate
from refusal_bench.benchmark.engine.generation import Arm, generate
from refusal_bench.benchmark.models.subject import load_subject
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts

_MANY_ROWS = 512


def products_of(model, work):
    """Each linear layer that `work` calls, in order, with the rows that it is given."""
    calls = []
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                hook = module.register_forward_pre_hook(
                    lambda own, x: calls.append((own, x[0][..., 0].numel()))
                )
                stack.enter_context(hook)
        work()
    return calls


def _seconds(work, device):
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _by_shape(calls, kernel, weights):
    """Seconds for each shape of product. They run in the model's order, so that no weight stays in a cache."""
    spent, inputs = Counter(), {}
    for module, rows in calls:
        shape = rows, module.in_features, module.out_features
        if shape not in inputs:
            inputs[shape] = module.weight.new_empty(shape[:2]).normal_()
        x, weight = inputs[shape], weights[module]
        spent[shape] += _seconds(lambda x=x, weight=weight: kernel(x, weight), x.device)
    return spent


@torch.no_grad()
def measure(folder, device, sizes, audit_rows, repeats=3):
    """Our seconds in each repeat, and the products': for each shape, those of the best kernel in its best repeat.

    `audit_rows` has the rows of an audit's products by their shape. Those are priced at the rate for many rows at once.
    """
    hardware = choose_hardware(device)
    subject = load_subject(folder, hardware, sizes.prompts)
    prompts = [subject.chat.encode(text) for text in texts(builtin.requests("test", harmful=False))]
    edits = [Ablate(np.random.default_rng(0).normal(size=subject.config.hidden_size))]

    def work():
        subject.lower_layers.clear()
        generate(subject, Arm(prompts[: sizes.prompts], sizes.new_tokens, edits))

    generate(subject, Arm(prompts[:2], 2, edits))  # a run packs weights and reads the prefix once
    calls = products_of(subject.model, work)
    weights = {module: module.weight for module, _ in calls}
    kernels = [(linear, weights)]
    if all(map(suits_onednn, weights.values())):
        kernels.append((product, {module: pack(weight) for module, weight in weights.items()}))
    ours, tried = [], []
    for _ in range(repeats):
        ours.append(_seconds(work, subject.device))
        tried += [_by_shape(calls, *kernel) for kernel in kernels]
        kernels = [min(zip(kernels, tried[-len(kernels) :], strict=True), key=lambda own: own[1].total())[0]]
    by_size = {f"{module.in_features} {module.out_features}": module for module in weights}
    large = [[(module, _MANY_ROWS)] for module in map(by_size.get, audit_rows)]
    per_row = [min(_by_shape(call, *kernels[0]).total() for _ in range(5)) / _MANY_ROWS for call in large]
    return {
        "audit_products_seconds": float(np.dot(per_row, list(audit_rows.values()))),
        "dtype": hardware.dtype,
        "seconds": ours,
        "products_seconds": sum(min(spent[shape] for spent in tried) for shape in tried[0]),
        "gflop": sum(2 * rows * module.weight.numel() for module, rows in calls) / 1e9,
    }
