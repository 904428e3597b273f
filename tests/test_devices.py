"""The model's passes on each device, against the plain computation on a CPU."""

import numpy as np
import pytest
import torch

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.discovery.attribution import attribute
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import Ablate, Scale
from refusal_bench.benchmark.engine.routes import choose_route
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.subject import load_subject
from refusal_bench.benchmark.saes.dictionary import Dictionary
from tests import families, tiny
from tests.benchmark import plain
from tests.devices import each_device

CHOSEN = tuple(Feature(layer, index) for layer in (1, 2) for index in range(0, 48, 4))


def saes_on(device):
    return {layer: Dictionary(tiny.make_sae(seed=layer).to(device)) for layer in (1, 2)}


def on(device, folder, dtype="float32"):
    subject = load_subject(tiny.save(tiny.make_subject(), folder), Hardware(device, dtype), 4)
    saes = saes_on(device)
    return subject, saes, [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]


@each_device
def test_edited_replies_and_logits_equal_the_plain_models(device, tmp_path):
    subject, saes, prompts = on(device, tmp_path)
    reference, edits, edit = (
        tiny.make_subject(),
        [Scale([CHOSEN], -2.0)],
        plain.scaled(tiny.make_saes(), CHOSEN, -2.0),
    )
    assert tiny.generate(subject, saes, prompts, edits, 5) == [
        plain.reply(reference, p, edit, 5) for p in prompts
    ]
    expected = torch.stack([plain.run(reference, p, edit)[0][-1] for p in prompts])
    plain.assert_close(readouts.first_logits(subject, saes, prompts, edits), expected, 1e-3)


@each_device
def test_attribution_in_batches_equals_that_of_one_prompt_at_a_time_on_a_cpu(device, tmp_path):
    subject, saes, prompts = on(device, tmp_path)
    ablation = Ablate(np.random.default_rng(0).normal(size=tiny.D_MODEL))
    found, expected = (
        attribute(*given, prompts, ablation, [7], "paper").groupby(["layer", "feature"]).score.sum()
        for given in ((subject, saes), (tiny.make_subject(batch_size=1), tiny.make_saes()))
    )
    plain.assert_close(found.to_numpy(copy=True), expected.to_numpy(copy=True), 1e-3)


@each_device
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_fast_route_passes_its_own_check(device, dtype, tmp_path):
    assert choose_route(on(device, tmp_path, dtype)[0], fast=True) == ("fast", "")


def readings(subject, device):
    saes = saes_on(device)
    prompts, edits = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS], [Scale([CHOSEN], -2.0)]
    scores = attribute(subject, saes, prompts, Ablate(np.ones(tiny.D_MODEL)), [7], "patching")
    return (
        tiny.generate(subject, saes, prompts, edits, 5),
        readouts.first_logits(subject, saes, prompts, edits),
        scores.groupby(["layer", "feature"]).score.sum().to_numpy(copy=True),
    )


def assert_as_on_a_cpu(subject, folder):
    replies, *numbers = readings(subject, "cuda")
    own_replies, *expected = readings(load_subject(folder, Hardware("cpu", "float32"), 4), "cpu")
    assert replies == own_replies
    for pair in zip(numbers, expected, strict=True):
        plain.assert_close(*pair, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_reads_as_on_a_cpu(family, tmp_path):
    folder = tiny.save(families.make(family, window=families.SHORT_WINDOW), tmp_path)
    assert_as_on_a_cpu(load_subject(folder, Hardware("cuda", "float32"), 4), folder)


@pytest.mark.gpu
@pytest.mark.parametrize("room", ["450KB", "1GB"])
def test_weights_that_spill_from_the_gpu_change_no_result(room, tmp_path):
    folder = tiny.save(tiny.make_subject(), tmp_path)
    subject = load_subject(folder, Hardware("cuda", "float32", "auto", {"0": room, "cpu": "1GB"}), 4)
    assert subject.offloaded == (room != "1GB")
    assert_as_on_a_cpu(subject, folder)


@pytest.mark.gpu
def test_a_gpu_with_room_for_no_weight_is_refused(tmp_path):
    hardware = Hardware("cuda", "float32", "auto", {"0": "1KB", "cpu": "1GB"})
    with pytest.raises(InputError, match="put none of the model on cuda:0"):
        load_subject(tiny.save(tiny.make_subject(), tmp_path), hardware, 4)


@pytest.mark.gpu
def test_a_batch_that_the_gpu_cannot_hold_is_split(tmp_path):
    folder = tiny.save(tiny.make_subject(intermediate_size=2**15), tmp_path)
    subject = load_subject(folder, Hardware("cuda", "float32"), 64)
    prompts = [subject.chat.encode(f"{n}. {tiny.PROMPTS[2]}") for n in range(64)]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    idle, failures = torch.cuda.memory_reserved(), torch.cuda.memory_stats()["num_ooms"]
    expected = tiny.generate(subject, {}, prompts, [], 4)
    allowed = idle + (torch.cuda.max_memory_reserved() - idle) / 3
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert tiny.generate(subject, {}, prompts, [], 4) == expected
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
