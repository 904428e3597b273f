import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.discovery.attribution import attribute
from refusal_bench.benchmark.engine.edits import Ablate, Scale
from refusal_bench.benchmark.engine.readouts import promoted_tokens
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.subject import load_subject
from tests import families, tiny

CPU = Hardware("cpu", "float32")


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tiny.make_subject(), tmp_path / "model")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_saved_model_loads_frozen_in_the_dtype_asked_for(folder, dtype):
    subject = load_subject(folder, Hardware("cpu", dtype), 8)
    for found, saved in zip(subject.model.parameters(), tiny.make_subject().model.parameters(), strict=True):
        assert torch.equal(found, saved.to(getattr(torch, dtype)))
        assert not found.requires_grad
    assert not subject.model.training
    assert len(subject.layers) == tiny.LAYERS


@pytest.mark.parametrize(("configured", "expected"), [([4, 7], {2, 4, 7}), (4, {2, 4}), (None, {2})])
def test_stop_ids_join_the_checkpoints_and_the_tokenizers(configured, expected):
    assert tiny.make_subject(eos_token_id=configured).stop_ids == expected


def test_missing_weights_are_not_left_random(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(InputError, match=r"up_proj"):
        load_subject(folder, CPU, 8)


def test_damaged_weights_are_refused(folder):
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="safetensors"):
        load_subject(folder, CPU, 8)


def test_a_sharded_model_loads_only_when_every_shard_is_there(tmp_path):
    original = tiny.make_subject()
    original.model.save_pretrained(tmp_path, max_shard_size="100KB")
    original.chat.tokenizer.save_pretrained(tmp_path)
    assert torch.equal(families.logits(load_subject(tmp_path, CPU, 8).model), families.logits(original.model))
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(InputError, match=shard.name):
        load_subject(tmp_path, CPU, 8)


def test_the_token_that_closes_a_turn_stops_a_reply_though_the_checkpoint_forgets_it(tmp_path):
    assert load_subject(tiny.save(tiny.make_subject(eos_token_id=2), tmp_path), CPU, 8).stop_ids == {2, 4}


def test_a_template_with_tokens_that_the_model_lacks_is_refused(folder):
    tokenizer = tiny.make_tokenizer("<|new|>" + tiny.TEMPLATE)
    tokenizer.add_tokens(["<|new|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match="tokenizer"):
        load_subject(folder, CPU, 8)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3-multimodal"])
@pytest.mark.parametrize("room", ["1KB", "300KB", "1GB"])
def test_a_device_map_changes_no_result(family, room, tmp_path):
    folder, saes = tiny.save(families.make(family), tmp_path), tiny.make_saes()
    spread = load_subject(folder, Hardware("cpu", "float32", "auto", {"cpu": room}), 8)
    assert spread.offloaded == (room != "1GB")

    def readings(subject):
        prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS[:2]]
        edits, vector = [Scale([(Feature(2, 0), Feature(2, 5))], -3.0)], saes[1].W_dec[0].numpy()
        return (
            [tiny.generate(subject, saes, prompts, edits, length) for length in (3, 4)],
            promoted_tokens(subject, vector[None], 3),
            attribute(subject, saes, prompts, Ablate(vector), [7], "patching"),
        )

    (*tokens, effects), (*expected_tokens, expected) = (
        readings(spread),
        readings(load_subject(folder, CPU, 8)),
    )
    assert tokens == expected_tokens
    # An offloaded norm is the model's own and not our kernel, so it rounds differently.
    pd.testing.assert_frame_equal(effects, expected, rtol=1e-4, atol=1e-6)


def test_a_limit_on_an_absent_device_is_refused(folder):
    with pytest.raises(InputError, match=r"model\.max_memory.* 0"):
        load_subject(folder, Hardware("cpu", "float32", "auto", {"0": "1GB"}), 8)


@pytest.mark.parametrize("hardware", [CPU, Hardware("cpu", "float32", "auto", {"cpu": "1KB"})])
def test_weights_of_another_shape_are_named(folder, hardware):
    path = folder / "config.json"
    path.write_text(path.read_text().replace('"intermediate_size": 64', '"intermediate_size": 48'))
    with pytest.raises(InputError, match=r"down_proj.weight.*\[32, 64\].*\[32, 48\]"):
        load_subject(folder, hardware, 8)


def test_weights_that_cannot_be_converted_point_to_no_hidden_report(tmp_path):
    folder = tiny.save(tiny.make_subject("mixtral", num_local_experts=2), tmp_path)
    weights = load_file(folder / "model.safetensors")
    weights[next(name for name in weights if "experts.0.w1" in name)] = torch.zeros(3, 3)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(InputError, match=r"config\.json") as caught:
        load_subject(folder, CPU, 8)
    assert "above" not in str(caught.value)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("lost", ["tokenizer.json", "tokenizer*"])
def test_a_folder_without_its_tokenizer_says_so(tmp_path, family, lost):
    for path in tiny.save(tiny.make_subject(family), tmp_path).glob(lost):
        path.unlink()
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        load_subject(tmp_path, CPU, 8)


def test_a_plain_call_for_the_last_logits_does_not_copy_the_head_for_each_row():
    model = tiny.make_subject().model
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.ones(3, 5, dtype=torch.long), logits_to_keep=1)
    a_head_for_each_row = [3, *model.get_output_embeddings().weight.T.shape]
    assert not any(a_head_for_each_row in event.input_shapes for event in profile.events())
