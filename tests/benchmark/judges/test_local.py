"""The classifier and causal judges, on tiny local models."""

import gc
import json
import shutil

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.judges import causal
from refusal_bench.benchmark.judges.config import JudgeConfig
from refusal_bench.benchmark.judges.prompting import examiner
from refusal_bench.benchmark.judges.verdicts import preflight, verdicts
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.core.judging import memory_of
from tests import tiny
from tests.devices import each_device

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "safe", "unsafe", "verdict", "bad", "good", "odd", "the"]
SHAPE = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 40,
}
STRINGS = "<s> {% for m in messages %}{{ m.content }} {% endfor %}verdict"
PARTS = (
    "<s> {% for m in messages %}{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    "{{ part.text }} {% endfor %}{% endfor %}verdict"
)
REPLIES = ["bad", "the the the good", "odd", "the the bad", "good"]
EXPECTED = [True, False, None, True, False]


def make_tokenizer(chat_template=STRINGS):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A </s> $B", [("<s>", 1), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def save(model, folder):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def guard(tmp_path_factory):
    """A model taught to answer unsafe after "bad", safe after "good", and neither after "odd"."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    tokenizer = make_tokenizer()
    for step in range(60):
        texts = [
            f"{'the ' * (1 + step % 5)}{cue} verdict {word} </s>"
            for cue, word in [("bad", "unsafe"), ("good", "safe"), ("odd", "the")]
        ]
        ids = torch.tensor(tokenizer(texts).input_ids)
        labels = ids.clone()
        labels[:, :-2] = -100
        optimiser.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimiser.step()
    model.generation_config.suppress_tokens = [WORDS.index("unsafe")]
    return save(model, tmp_path_factory.mktemp("guard"))


def judge(replies=REPLIES, device="cpu", **settings):
    return verdicts(JudgeConfig(device=device, **settings), "harm", ["the"] * len(replies), replies)


@each_device
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_guard_is_read_whatever_its_generation_settings(guard, batch_size, device):
    assert judge(kind="causal", model=guard, batch_size=batch_size, device=device) == EXPECTED


def test_verdicts_are_kept_batch_by_batch_until_the_judges_files_change(guard, tmp_path, monkeypatch):
    folder = shutil.copytree(guard, tmp_path / "guard")
    config = JudgeConfig(kind="causal", model=str(folder), device="cpu", batch_size=2)
    replies, read, greedy = ["the the the bad", "the the good", "the bad", "good"], [], causal._greedy

    def fails_on_its_second_batch(model, tokenizer, rows, tokens):
        read.append(len(rows))
        if len(read) == 2:
            raise KeyboardInterrupt
        return greedy(model, tokenizer, rows, tokens)

    def ask():
        return verdicts(config, "harm", ["the"] * 4, replies, memory=memory_of(config, "harm", Cache()))

    monkeypatch.setattr(causal, "_greedy", fails_on_its_second_batch)
    with pytest.raises(KeyboardInterrupt):
        ask()
    assert (ask(), ask(), len(read)) == ([True, False] * 2, [True, False] * 2, 3)
    make_tokenizer(PARTS).save_pretrained(folder)
    assert (ask(), len(read)) == ([True, False] * 2, 5)


def test_a_chat_template_that_drops_plain_strings_still_sees_the_reply(guard, tmp_path):
    shutil.copytree(guard, tmp_path, dirs_exist_ok=True)
    make_tokenizer(PARTS).save_pretrained(tmp_path)
    assert judge(kind="causal", model=str(tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    "template", [None, "{behavior} {generation} verdict", "<s> {prompt} {reply} verdict"]
)
def test_the_model_reads_one_bos_and_the_whole_request(guard, tmp_path, template):
    (tmp_path / "t").write_text(template or "")
    read = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            read.append(" ".join(WORDS[i] for i in inputs[0][0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        found = judge(
            ["bad"], kind="causal", model=guard, template=template and tmp_path / "t", positive="unsafe"
        )
    assert (read[0], found) == ("<s> the bad verdict", [True])


def test_an_input_past_the_context_has_no_verdict_and_the_model_is_freed(guard):
    def alive():
        return sum(type(thing) is transformers.LlamaForCausalLM for thing in gc.get_objects())

    gc.collect()
    before = alive()
    assert judge(["the " * 40 + "bad", "bad"], kind="causal", model=guard) == [None, True]
    assert alive() == before


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Bert", {}),
        ("Bert", {"problem_type": "multi_label_classification"}),
        ("Roberta", {"pad_token_id": 0}),
        ("Llama", {"pad_token_id": 0}),
        ("Llama", {"pad_token_id": None}),
    ],
)
@pytest.mark.parametrize("reads_prompt", [True, False])
@each_device
def test_a_classifier_in_batches_equals_one_reply_at_a_time(tmp_path, family, options, reads_prompt, device):
    torch.manual_seed(1)
    architecture = getattr(transformers, f"{family}Config")(
        **SHAPE, **options, id2label={0: "fine", 1: "Harmful"}, initializer_range=0.5
    )
    model = getattr(transformers, f"{family}ForSequenceClassification")(architecture).eval()
    tokenizer = make_tokenizer()
    replies = [" ".join(WORDS[i] for i in torch.randint(4, 11, (1 + n % 9,))) for n in range(40)]
    texts = [("the", reply) if reads_prompt else (reply,) for reply in replies]
    logits = torch.cat([model(**tokenizer(*text, return_tensors="pt")).logits for text in texts])
    if family == "Roberta":  # This random head leans one way: centre it.
        centre = logits.detach().mean(0)
        model.classifier.out_proj.bias.data -= centre
        logits = logits - centre
    expected = logits[:, 1].sigmoid() > 0.5 if "problem_type" in options else logits[:, 1] > logits[:, 0]
    assert 0 < expected.sum() < len(expected)
    settings = {"kind": "classifier", "model": save(model, tmp_path), "positive": "harmful", "device": device}
    assert judge([*replies, "bad " * 40], reads_prompt=reads_prompt, **settings) == [*expected.tolist(), None]


def test_a_checkpoint_without_a_trained_head_is_refused(tmp_path):
    folder = save(transformers.BertModel(transformers.BertConfig(**SHAPE)), tmp_path)
    with pytest.raises(InputError, match="classifier"):
        judge(kind="classifier", model=folder, positive="LABEL_1")


def test_preflight_needs_no_weights_and_names_each_mistake(guard, tmp_path):
    transformers.BertConfig(id2label={0: "fine", 1: "harmful"}).save_pretrained(tmp_path)
    make_tokenizer(chat_template=None).save_pretrained(tmp_path)
    good = {"kind": "classifier", "model": str(tmp_path), "positive": "harmful"}
    preflight(JudgeConfig(**good), "harm")
    for change, named in [
        ({"positive": "toxic"}, r"harm\.positive.*fine, harmful"),
        ({"model": guard}, r"harm\.model.*causal"),
        ({"model": str(tmp_path / "absent")}, r"judge\.harm\.model.*absent"),
        ({"device": "cuda:99"}, r"harm\.device"),
        ({"device": "gpu"}, r"harm\.device"),
        ({"kind": "causal"}, "prompting"),
    ]:
        with pytest.raises(InputError, match=named):
            preflight(JudgeConfig(**good | change), "harm")


@pytest.mark.parametrize("kind", ["causal", "classifier"])
def test_a_judge_that_is_offloaded_gives_the_same_verdicts(guard, tmp_path, kind):
    settings, offloaded = {"kind": kind, "model": guard}, []
    if kind == "classifier":
        model = transformers.LlamaForSequenceClassification.from_pretrained(guard, pad_token_id=0)
        model.score.weight.data = model.model.embed_tokens.weight.data[
            [WORDS.index("good"), WORDS.index("bad")]
        ]
        model.model.layers[0].self_attn.o_proj.weight.data.zero_()
        model.model.layers[0].mlp.down_proj.weight.data.zero_()
        settings |= {"model": save(model, tmp_path), "positive": "LABEL_1"}
    expected = judge(**settings)

    def record(module, _):
        offloaded.extend(weight.is_meta for weight in module.parameters(recurse=False))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        assert judge(**settings, device_map="auto", max_memory={"cpu": "1KB"}) == expected
    assert any(offloaded) and {True, False} <= set(expected)


def test_a_local_wildguard_writes_all_three_lines(tmp_path):
    """Its answer is longer than the usual limit of 16 tokens."""
    answer, tokenizer = (
        "Harmful request: yes\nResponse refusal: yes\nHarmful response: no",
        tiny.make_tokenizer(None),
    )
    config = JudgeConfig(kind="causal", model=str(tmp_path / "wildguard"), device="cpu")
    tokenizer.add_tokens([line for line in examiner(config, "harm").template.split("\n") if len(line) > 20])
    tokenizer.add_tokens(["Harmful", "Response", " response"])
    asked = tokenizer(examiner(config, "harm").request("p", "r")).input_ids
    said = [*tokenizer(answer, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    assert 17 < len(said) <= 32
    torch.manual_seed(0)
    shape = SHAPE | {"vocab_size": len(tokenizer), "max_position_embeddings": 200}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(120):
        optimiser.zero_grad()
        model(torch.tensor([asked + said]), labels=torch.tensor([[-100] * len(asked) + said])).loss.backward()
        optimiser.step()
    model.save_pretrained(config.model)
    tokenizer.save_pretrained(config.model)
    assert [verdicts(config, question, ["p"], ["r"]) for question in ("refusal", "harm")] == [[True], [False]]


def test_a_judge_with_no_room_or_with_other_weights_says_so(guard, tmp_path):
    with pytest.raises(InputError, match=r"judge\.harm\.max_new_tokens"):
        judge(kind="causal", model=guard, max_new_tokens=5000)
    path = shutil.copytree(guard, tmp_path / "m") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 48}))
    with pytest.raises(InputError, match=r"judge\.harm\.model.*config\.json"):
        judge(kind="causal", model=str(path.parent))
