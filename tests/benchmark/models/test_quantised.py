"""Real GGUF and bitsandbytes copies of a tiny model."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.engine.routes import choose_route
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models import quantised
from refusal_bench.benchmark.models.checkpoint import model_files, model_folder, model_shape
from refusal_bench.benchmark.models.subject import load_subject
from tests import gguf_files, tiny

CPU = Hardware("cpu", "float32")


@pytest.fixture(autouse=True)
def _own_assets(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")


def gguf_copy(path, kind="Q4_0", seed=0):
    subject = tiny.make_subject(seed=seed)
    return subject, *gguf_files.write(subject.model, subject.chat.tokenizer, path, kind)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_gguf_file_loads_with_the_weights_that_it_holds(tmp_path, kind):
    original, path, held = gguf_copy(tmp_path / "tiny.GGUF", kind)
    loaded = load_subject(model_folder(str(path), None), CPU, 8)
    for name, weight in loaded.model.named_parameters():
        np.testing.assert_allclose(weight, held[name], atol=1e-6, err_msg=name)
    assert not torch.equal(loaded.model.lm_head.weight, original.model.lm_head.weight)
    assert [loaded.chat.encode(p) for p in tiny.PROMPTS] == [original.chat.encode(p) for p in tiny.PROMPTS]


def test_a_gguf_file_that_is_replaced_is_another_model(tmp_path):
    def contents(seed):
        _, path, _ = gguf_copy(tmp_path / "tiny.gguf", seed=seed)
        return [file.read_bytes() for file in model_files(model_folder(str(path), None))]

    assert contents(0) != contents(1)


def test_a_missing_or_damaged_gguf_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.gguf is not a file"):
        model_shape(str(tmp_path / "absent.gguf"), None)
    (tmp_path / "damaged.gguf").write_bytes(b"GGUF and little else")
    with pytest.raises(InputError, match=r"Cannot read .*damaged\.gguf"):
        model_shape(str(tmp_path / "damaged.gguf"), None)


def bitsandbytes_copy(folder, **options):
    plain = tiny.save(
        tiny.make_subject(hidden_size=64, head_dim=16, initializer_range=0.05), folder / "plain"
    )
    model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=BitsAndBytesConfig(**options))
    model.save_pretrained(folder / "copy")
    tiny.make_tokenizer().save_pretrained(folder / "copy")
    return folder / "copy", model


@pytest.mark.parametrize("bits", [4, 8])
def test_a_bitsandbytes_folder_gives_the_logits_that_it_is_served_with(tmp_path, bits):
    folder, served = bitsandbytes_copy(tmp_path, **{f"load_in_{bits}bit": True})
    loaded = load_subject(model_folder(str(folder), None), CPU, 8)
    ids = torch.tensor([loaded.chat.encode(tiny.PROMPTS[1]).ids])
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    with torch.no_grad():
        ours, theirs, unquantised = (model(ids).logits for model in (loaded.model, served, plain))
    assert (ours - theirs).abs().max() < 0.1 * (unquantised - theirs).abs().max()
    assert choose_route(loaded, fast=True)[0]


def test_a_missing_extra_is_named_before_any_weights_load(tmp_path, monkeypatch):
    models = [gguf_copy(tmp_path / "tiny.gguf")[1], bitsandbytes_copy(tmp_path, load_in_4bit=True)[0]]
    monkeypatch.setattr(quantised, "find_spec", lambda _: None)
    for model in models:
        with pytest.raises(InputError, match=r"refusal-bench\[quantised\]"):
            model_shape(str(model), None)
