"""Parts with a planted false backward pass are found, and true ones are not blamed."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.models.gradients import TOLERANCE, gradient_errors
from refusal_bench.benchmark.models.subject import load_subject
from tests import architectures, families, tiny

DTYPES = [torch.float32, torch.bfloat16]


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()


FAULTS = {
    "none passes": torch.Tensor.detach,
    "half passes": lambda x: (x + x.detach()) / 2,
    "twice as much": lambda x: 2 * x - x.detach(),
    "not written": NoBackward.apply,
}


def blamed(subject, dtype):
    subject.model.to(dtype)
    errors = gradient_errors(subject)
    assert errors
    return {part: error for part, error in errors.items() if error > TOLERANCE}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "qwen3_moe"])
def test_a_true_backward_pass_is_accepted(name, dtype):
    assert blamed(architectures.make(name), dtype) == {}


@pytest.mark.system
@pytest.mark.parametrize("name", sorted(set(architectures.CHAT) - {"hrm_text", "longcat_flash"}))
def test_no_architecture_is_blamed(name):
    subject = architectures.make(name)
    for dtype in DTYPES[:1] if name == "inkling2_text" else DTYPES:  # its own code fails once all is cast
        assert blamed(subject, dtype) == {}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("part", "inner"), [("mlp", "experts"), ("self_attn", "o_proj")])
def test_a_false_one_is_found_in_a_single_layer(part, inner, fault, dtype):
    subject = architectures.make("gpt_oss")
    module = subject.layers[2].get_submodule(f"{part}.{inner}")
    module.register_forward_hook(lambda *call: FAULTS[fault](call[-1]))
    assert list(blamed(subject, dtype)) == [f"{part} of layer 2"]


def test_mxfp4_experts_load_as_plain_weights_with_a_true_gradient(tmp_path):
    original = architectures.make("gpt_oss", intermediate_size=32)
    original.model.config.quantization_config = {"quant_method": "mxfp4"}
    weights = load_file(tiny.save(original, tmp_path) / "model.safetensors")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])
    for name, weight in original.model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes = torch.randint(16, weight.mT.shape)
            weight.copy_(values[codes].mT / 16)
            del weights[name]
            weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()[:, :, None]
            weights[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 4, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    subject = load_subject(tmp_path, Hardware("cpu", "float32"), 8)
    assert torch.allclose(families.logits(subject.model), families.logits(original.model), atol=1e-4)
    assert blamed(subject, torch.float32) == {}
