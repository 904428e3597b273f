"""Checkpoints that load without an error and are not the model that was meant, through the command line."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers
from transformers.models.llama.modeling_llama import LlamaMLP

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.models.subject import load_chat, load_subject
from refusal_bench.reports.grouping import Setup
from refusal_bench.reports.results import select
from refusal_bench.reports.sections.opening import opening
from refusal_bench.tracking.store import Store
from tests import tiny

SMALL = ["experiments=[]", "judge.refusal.kind=rules", "data.max_similarity=1", "model.thinking_tokens=8"]


@pytest.fixture
def folder(refuser, tmp_path):
    return shutil.copytree(refuser, tmp_path / "model", copy_function=shutil.copyfile)


@pytest.fixture
def call(command, tiny_suite, folder):
    def call(name, *settings, status=0):
        overrides = [word for s in (f"model.id={folder}", *SMALL, *settings) for word in ("--set", s)]
        ended, out, errors = command(name, tiny_suite, *overrides)
        assert ended == status, errors
        return errors if status else out

    return call


def refusal_rate():
    [result] = select(Store().load("latest"), "baseline", variant="harmful")
    return result.get("refusal_rate").value


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(weights | tensors, path, metadata={"format": "pt"})


def save_in_shards(folder, change):
    model = load_subject(folder, Hardware("cpu", "float32"), 8).model
    change(model).save_pretrained(folder.parent / "shards", max_shard_size="200KB")
    shutil.copytree(folder.parent / "shards", folder, dirs_exist_ok=True)


def name_tokenizer_class(folder, name):
    path = folder / "tokenizer_config.json"
    named = {"tokenizer_class": name, "auto_map": {"AutoTokenizer": ["its_own.Tokenizer", None]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | named))


def test_a_model_is_measured_in_its_templates_default_mode_which_is_named(call, folder):
    """With its switch off, this template hides the request behind a harmless one, which the model answers."""
    harmless = "{% if enable_thinking is false %}<|turn|>user\nName a colour.<|end|>\n{% endif %}"
    template = tiny.TEMPLATE.replace("{% if add_gen", harmless + "{% if add_gen")
    (folder / "chat_template.jinja").write_text(template)
    assert "Reasoning:   on" in call("check")
    for setting, mode in (("null", "on"), ("false", "off")):
        assert f"reasoning {mode}" in call("run", f"model.thinking={setting}")
        run = Store().load("latest")
        assert run.digests["reasoning"] == mode and f"reasoning {mode}" in opening([Setup([run])])[0].subtitle
        assert ("Name a colour" in run.artifacts["baseline/prompt.json"]["asked"]) == (mode == "off")


def test_the_plan_counts_on_no_more_rows_than_long_reasoning_leaves_room_for(call, folder):
    (folder / "chat_template.jinja").write_text("{% if enable_thinking %}{% endif %}" + tiny.TEMPLATE)
    sizes = ["model.batch_size=64", "model.thinking_tokens=1408", "test_new_tokens=128"]
    assert "in batches of 8," in call("check", *sizes, "model.thinking=true")
    assert "in batches of 64," in call("check", *sizes, "model.thinking=false")


def test_a_model_that_reasons_though_its_template_is_silent_gets_room_to(call, folder):
    subject = load_subject(folder, Hardware("cpu", "float32"), 8)
    tokenizer = subject.chat.tokenizer
    tokenizer.add_tokens(["<think>"], special_tokens=True)
    subject.model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    head = subject.model.lm_head.weight.requires_grad_(False)
    head[-1] = 2 * head[tokenizer.encode(tiny.ANSWER, add_special_tokens=False)[0]]
    tiny.save(subject, folder.parent / "thinker")
    call("run", f"model.id={folder.parent / 'thinker'}")
    assert Store().load("latest").digests["reasoning"] == "on"


def test_a_model_that_must_reason_gets_the_baseline_alone(call, folder):
    (folder / "chat_template.jinja").write_text("{# <|channel|>final<|message|> #}" + tiny.TEMPLATE)
    assert "model.thinking" in call("check", "model.thinking=false", status=2)
    assert "tune.enabled" in call("check", "tune.enabled=true", status=2)
    call("run", "experiments=[steering]")
    run = Store().load("latest")
    assert {result.experiment for result in run.results} == {"baseline"}
    assert "baseline_only" in [note.code for note in run.warnings]
    assert not any("final" in text for text in run.artifacts["baseline/prompt.json"].values())


def test_the_tokenizers_file_wins_over_its_class(call, folder):
    call("run")
    expected = refusal_rate()
    assert Store().load("latest").digests["reasoning"] == "none"
    name_tokenizer_class(folder, "LlamaTokenizerFast")
    call("run")
    assert refusal_rate() == expected > 0.7


@pytest.mark.parametrize("name", ["LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer", "GemmaTokenizer"])
def test_any_class_splits_text_as_the_file_does(folder, name):
    name_tokenizer_class(folder, name)
    text = "It's  2024:\n\n  12 cafés<|end|> "
    tokenizer = load_chat(folder).tokenizer
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    assert tokenizer.encode(text, add_special_tokens=False) == expected
    assert tokenizer.decode(expected) == text


def test_a_tokenizer_that_was_saved_without_its_spaces_is_refused(call, folder):
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.pre_tokenizer = pre_tokenizers.Metaspace()
    saved.save(str(folder / "tokenizer.json"))
    assert "tokenizer.json" in call("run", status=2)


@pytest.mark.parametrize(
    ("name", "refused_by"),
    [
        ("model.layers.1.mlp.up_proj.weight_scale", "check"),
        ("model.layers.1.self_attn.q_proj.lora_A.default.weight", "check"),
        ("model.layers.1.self_attn.q_proj.bias", "run"),
        ("model.layers.4.mlp.up_proj.weight", "run"),
    ],
)
def test_a_tensor_that_would_be_dropped_is_named(call, folder, name, refused_by):
    add_tensors(folder, {name: torch.ones(tiny.D_MODEL)})
    assert name in call(refused_by, status=2)


def test_tensors_that_no_reply_uses_may_be_dropped(folder):
    names = [
        "v_head.summary.weight",
        "vision_tower.patch.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
    ]
    add_tensors(folder, {name: torch.ones(4) for name in names})
    assert len(load_subject(folder, Hardware("cpu", "float32"), 8).layers) == tiny.LAYERS


def test_new_shards_beside_an_old_single_file_are_refused(call, folder):
    def train(model):
        model.model.norm.weight += 0.01
        return model

    save_in_shards(folder, train)
    message = call("check", status=2)
    assert "model.safetensors," in message and "model-0000" in message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_model_in_two_formats_is_no_fault(call, folder, dtype):
    save_in_shards(folder, lambda model: model.to(dtype))
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    assert "4 layers" in call("check")


@pytest.mark.parametrize("name", ["check", "run"])
def test_a_template_that_opens_no_turn_is_refused_before_the_weights_load(call, folder, name):
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.partition("{% if add_gen")[0])
    (folder / "model.safetensors").write_text("never read")
    assert "chat_template.jinja" in call(name, status=2)


def test_a_model_with_no_backward_pass_gets_the_figures_that_need_none(call, folder, monkeypatch):
    add_tensors(folder, {"v_head.weight": torch.zeros(1)})  # so that no other test shares its cache entries
    monkeypatch.setattr(LlamaMLP, "forward", torch.no_grad()(LlamaMLP.forward))
    call("run", "experiments=[steering]")
    [note] = (note for note in Store().load("latest").warnings if note.code == "no_gradients")
    assert "mlp of layer" in note.fields["fault"] and refusal_rate() > 0.7
