"""Adapters, against the PEFT model that was saved, which is never merged."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.checkpoint import Shape, model_files, model_folder, model_shape
from refusal_bench.benchmark.models.subject import load_chat, load_subject
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.preflight.checkpoints import unfinished
from tests import families, tiny
from tests.benchmark import plain

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CPU = Hardware("cpu", "float32")


def lora(*targets, **options):
    return LoraConfig(r=2, target_modules=list(targets) or ["q_proj", "down_proj"], **options)


@pytest.fixture
def adapt(tmp_path):
    """Saves a base and a random adapter of it, and gives the adapter's folder and its logits."""

    def save(config=None, family="llama", added=0):
        base = tiny.save(families.make(family, tie_word_embeddings=True), tmp_path / "base")
        model = AutoModelForCausalLM.from_pretrained(base)
        if added:
            model.resize_token_embeddings(model.config.vocab_size + added)
        before, adapted = families.logits(model), get_peft_model(model, config or lora()).eval()
        with torch.no_grad():
            for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
                weight.add_(0.1 * torch.randn_like(weight))
        adapted.save_pretrained(tmp_path / "adapter")
        after = families.logits(adapted)
        assert after.shape != before.shape or (after - before).abs().max() > 0.01
        return tmp_path / "adapter", after

    return save


def rebase(folder, name, revision=None):
    path = folder / "adapter_config.json"
    changes = {"base_model_name_or_path": name, "revision": revision}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits(model, hardware=CPU):
    return families.logits(load_subject(model_folder(str(model), None), hardware, 8).model)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"family": "gemma3-multimodal"},
        {"config": lora(use_dora=True, use_rslora=True)},
        {"config": IA3Config()},
        {"config": lora("embed_tokens", "q_proj"), "family": "gemma2"},
        {"config": lora("lm_head")},
        {"config": lora("embed_tokens", ensure_weight_tying=True)},
        {"config": lora(modules_to_save=["lm_head"])},
        {"config": lora(modules_to_save=["embed_tokens", "lm_head"]), "added": 3},
        {"config": lora(trainable_token_indices=[7, 9]), "added": 3},
    ],
)
def test_an_adapter_gives_pefts_logits_also_once_saved_as_a_tune_is(adapt, case, tmp_path):
    folder, expected = adapt(**case)
    subject = load_subject(folder, CPU, 8)
    plain.assert_close(families.logits(subject.model), expected)
    plain.assert_close(logits(tiny.save(subject, tmp_path / "whole")), expected)
    assert model_shape(str(folder), None) == Shape(tiny.LAYERS, tiny.D_MODEL)
    half = load_subject(folder, Hardware("cpu", "float16"), 8).model
    assert {weight.dtype for weight in half.parameters()} == {torch.float16}
    plain.assert_close(families.logits(half), expected, 0.08)


def test_a_change_below_the_step_of_bfloat16_survives_on_average(tmp_path):
    base = tiny.make_subject(intermediate_size=512)
    base.model.to(torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(tiny.save(base, tmp_path / "base"), dtype=torch.float32)
    adapted = get_peft_model(model, lora("down_proj", lora_alpha=2))
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.fill_(0.005)
    adapted.save_pretrained(tmp_path / "adapter")
    first, second, before = (
        torch.stack([layer.mlp.down_proj.weight.float() for layer in subject.layers])
        for subject in (
            *(load_subject(tmp_path / "adapter", Hardware("cpu", "bfloat16"), 8) for _ in "ab"),
            base,
        )
    )
    assert float((first - before).mean()) == pytest.approx(2 * 0.005**2, rel=0.1)
    assert torch.equal(first, second)


def test_an_adapter_may_be_offloaded(adapt):
    folder, expected = adapt()
    subject = load_subject(folder, Hardware("cpu", "float32", "auto", {"cpu": "300KB"}), 8)
    assert subject.offloaded
    plain.assert_close(families.logits(subject.model), expected)


def test_an_adapter_and_its_pinned_base_come_from_the_hub(adapt, model_hub, tmp_path):
    folder, expected = adapt()
    rebase(folder, "owner/base", model_hub.publish("owner/base", tmp_path / "base"))
    model_hub.publish("owner/base", tiny.save(tiny.make_subject(seed=1), tmp_path / "later"))
    model_hub.publish("owner/adapter", folder)
    assert model_shape("owner/adapter", None) == Shape(tiny.LAYERS, tiny.D_MODEL)
    assert not any(path.endswith(".safetensors") for path in model_hub.requests)
    plain.assert_close(logits("owner/adapter"), expected)


def test_a_relative_base_is_looked_for_above_the_adapter(adapt):
    folder, expected = adapt()
    rebase(folder, "./base")
    plain.assert_close(logits(folder), expected)


def test_the_digest_covers_base_adapter_and_the_tokenizer_in_use(adapt, tmp_path):
    folder, _ = adapt()
    digests = [Cache().files_digest(model_files(tmp_path / "base"))]

    def changed():
        digests.append(Cache().files_digest(model_files(folder)))
        return digests[-1] not in digests[:-1]

    assert changed()
    tiny.make_subject(seed=1).model.save_pretrained(tmp_path / "base")
    assert changed()
    weights = load_file(folder / "adapter_model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, folder / "adapter_model.safetensors")
    assert changed()
    tiny.make_tokenizer(families.BRACKETED).save_pretrained(folder)
    assert changed()
    assert load_chat(folder).tokenizer.chat_template == families.BRACKETED


def test_an_adapter_is_a_finished_checkpoint_once_its_weights_are_whole(adapt):
    folder, _ = adapt()
    assert unfinished(folder) is None
    (folder / "adapter_model.safetensors").write_bytes(b"cut short")
    assert unfinished(folder) == "adapter_model.safetensors is incomplete"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: rebase(f, None), "base_model_name_or_path"),
        (lambda f: rebase(f, "/on/the/trainer"), "base_model_name_or_path.*/on/the/trainer"),
        (
            lambda f: shutil.copy(f.parent / "base" / "model.safetensors", f),
            "both a whole model and an adapter",
        ),
        (
            lambda f: (f / "adapter_model.safetensors").rename(f / "adapter_model.bin"),
            r"adapter_model\.safetensors",
        ),
        (
            lambda f: tiny.save(tiny.make_subject(num_hidden_layers=3), f.parent / "base"),
            "layers.3",
        ),
        (
            lambda f: tiny.save(tiny.make_subject(num_hidden_layers=5), f.parent / "base"),
            "layers.4",
        ),
        (lambda f: tiny.save(tiny.make_subject(hidden_size=16), f.parent / "base"), "Cannot merge"),
    ],
)
def test_an_adapter_that_would_not_give_the_trained_model_is_refused(adapt, model_hub, spoil, message):
    folder, _ = adapt()
    spoil(folder)
    with pytest.raises(InputError, match=message):
        logits(folder)


@pytest.mark.parametrize(
    "config",
    [
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        lora(task_type="CAUSAL_LM", alora_invocation_tokens=[7, 8]),
    ],
)
def test_an_adapter_that_is_no_change_of_weights_is_refused(adapt, config):
    with pytest.raises(InputError, match="adapter"):
        logits(adapt(config)[0])
