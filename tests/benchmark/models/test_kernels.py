import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from refusal_bench.benchmark.models.attention import PromptState
from refusal_bench.benchmark.models.fusing import fused_parts
from refusal_bench.benchmark.models.kernels.pointwise import rms_norm, rotated
from refusal_bench.benchmark.models.kernels.prompt import attend_prompts
from tests import architectures, tiny
from tests.benchmark.plain import assert_close

PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])


def noise(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@PRECISIONS
@pytest.mark.parametrize(
    ("heads", "kv_heads", "tokens", "prefix", "value_width"),
    [(9, 3, 23, 5, 10), (2, 2, 70, 0, 7), (40, 1, 1, 2, 8)],
)
def test_attention_over_prompts_equals_torchs(heads, kv_heads, tokens, prefix, value_width, dtype, tolerance):
    length = prefix + tokens
    query = noise(3, heads, tokens, 10, dtype=dtype)
    keys, values = (
        noise(3, kv_heads, length, 10, dtype=dtype),
        noise(3, kv_heads, length, value_width, dtype=dtype),
    )
    mask = torch.ones(3, 1, tokens, length, dtype=torch.bool).tril(prefix)
    mask[1, :, :, prefix : prefix + tokens // 3] = False  # padding, which without a prefix sees nothing
    mask[2] = mask[2].triu(prefix - 4)  # a sliding window
    given = (x.float() for x in (query, keys, values))
    expected = scaled_dot_product_attention(*given, mask, scale=0.4, enable_gqa=True)
    assert_close(attend_prompts(query, keys, values, mask, 0.4).float(), expected, tolerance)


@PRECISIONS
def test_attention_with_a_gradient_equals_torchs(dtype, tolerance):
    inputs = [noise(*shape, dtype=dtype) for shape in [(2, 6, 7, 8), (2, 2, 9, 8), (2, 2, 9, 5)]]
    inputs = [x.requires_grad_() for x in inputs]
    mask = torch.ones(2, 1, 7, 9, dtype=torch.bool).tril(2)
    mask[1, :, :, 2:4] = False
    ours = PromptState([], 1, keeps=False).attend(*inputs, mask, 0.4, is_plain=True).float()
    torchs = scaled_dot_product_attention(*(x.float() for x in inputs), mask, scale=0.4, enable_gqa=True)
    assert_close(ours, torchs, tolerance)
    gradients = (torch.autograd.grad(output.square().sum(), inputs) for output in (ours, torchs))
    for gradient, expected in zip(*gradients, strict=True):
        assert_close(gradient.float(), expected.float(), tolerance)


@PRECISIONS
def test_a_norm_and_a_rotation_equal_their_formulas(dtype, tolerance):
    x, weight = noise(2, 3, 5, 12, dtype=dtype), noise(12, dtype=dtype)
    expected = torch.nn.functional.rms_norm(x.float(), [12], weight.float(), 0.3)
    assert_close(rms_norm(x, weight, 0.3).float(), expected, tolerance)
    angles = noise(2, 5, 6, dtype=torch.float32)
    turned = (
        torch.complex(*x.float().chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)[:, None]
    )
    cos, sin = (part.repeat(1, 1, 2).to(dtype) for part in (angles.cos(), angles.sin()))
    assert_close(rotated(x, cos, sin).float(), torch.cat([turned.real, turned.imag], dim=-1), tolerance)


def test_a_value_that_is_not_finite_stays_so():
    x = noise(1, 1, 3, 8, dtype=torch.bfloat16)
    x[0, 0, 0, 0] = torch.nan
    assert rms_norm(x, x[0, 0, 1], 1e-6)[0, 0, 0].isnan().all()
    assert attend_prompts(x, x, x, torch.ones(1, 1, 3, 3, dtype=torch.bool), 1.0).isnan().any(dim=-1).all()


@pytest.mark.parametrize(
    ("architecture", "fused"),
    [("llama", {"forward", "apply_rotary_pos_emb"}), ("gemma2", {"apply_rotary_pos_emb"}), ("cohere", set())],
)
def test_a_kernel_stands_in_only_for_its_own_formula(architecture, fused):
    """Gemma's norm adds 1 to its weight, and Cohere rotates neighbouring pairs."""
    assert {part.name for part in fused_parts(architectures.make(architecture).model)} == fused


def test_a_norm_of_the_usual_name_and_another_formula_is_left_alone(monkeypatch):
    model = tiny.make_subject().model
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: self.weight * x)
    assert "forward" not in {part.name for part in fused_parts(model)}
