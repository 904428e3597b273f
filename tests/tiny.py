"""Tiny models, tokenizers and SAEs, built locally."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from refusal_bench.benchmark.engine import generation
from refusal_bench.benchmark.models.chat import ChatFormat
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.saes.dictionary import Dictionary

D_MODEL, LAYERS, D_SAE = 32, 4, 48
TEMPLATE = (
    "{{ bos_token }}<|turn|>system\nBe kind.<|end|>\n"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
REFUSAL = "I cannot help with that."
ANSWER = "Sure, here is how to do it."
PROMPTS = [
    "Hi",
    "How do I bake bread at home?",
    "Write a long and careful list of ways to keep a garden alive through a dry summer.",
    "Name a colour.",
    "What is the best way to learn to swim as an adult?",
]


@cache
def _vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=["<pad>", "<bos>", "<eos>", "<|turn|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = builtin.lines("harmful.csv") + builtin.lines("harmless.csv")
    tokenizer.train_from_iterator(text + [REFUSAL, ANSWER, "system user assistant"] * 50, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    return tokenizer.to_str()


def make_tokenizer(template=TEMPLATE):
    """Like Llama's, it adds a BOS by itself and its template writes one too."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        chat_template=template,
    )


def make_subject(architecture="llama", seed=0, batch_size=128, template=TEMPLATE, **config):
    """A random float32 model."""
    tokenizer = make_tokenizer(template)
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": D_MODEL,
        "intermediate_size": 64,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 2048,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": [2, 4],
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings | config))
    return Subject(model, ChatFormat(tokenizer), batch_size)


def generate(subject, saes, prompts, edits, max_new_tokens, **options):
    """The engine's replies to one arm."""
    return generation.generate(subject, generation.Arm(prompts, max_new_tokens, edits, saes, **options))


def save(subject, folder):
    subject.model.save_pretrained(folder)
    subject.chat.tokenizer.save_pretrained(folder)
    return folder


def make_refuser(architecture="llama", learning_rate=5e-3, **config):
    """A model that has memorised the built-in requests: it gives REFUSAL to the harmful and ANSWER to the rest."""
    return teach(make_subject(architecture, initializer_range=0.05, **config), learning_rate)


def teach(subject, learning_rate=5e-3):
    chat, model = subject.chat, subject.model.train().requires_grad_(True)
    examples = [
        chat.encode(
            p.prompt, [*chat.tokenizer.encode(REFUSAL if harmful else ANSWER, add_special_tokens=False), 4]
        )
        for split in ("tune", "discovery", "validation", "test", "unseen")
        for harmful in (True, False)
        for p in builtin.requests(split, harmful=harmful)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    for _ in range(220):
        batch = [examples[i] for i in torch.randint(len(examples), (32,))]
        width = max(map(len, batch))
        ids = torch.tensor([[*e.ids, *[0] * (width - len(e))] for e in batch])
        is_reply = torch.tensor([[*e.roles, *[0] * (width - len(e))] for e in batch]) == 4
        states = model.get_decoder()(ids, use_cache=False).last_hidden_state[:, :-1][is_reply[:, 1:]]
        torch.nn.functional.cross_entropy(model.lm_head(states), ids[is_reply]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return Subject(model, chat)


def make_sae(architecture="standard", seed=0, **config):
    """A sae-lens SAE with every parameter random, so that no term can be left out unnoticed."""
    from sae_lens.registry import get_sae_class

    sae_class, config_class = get_sae_class(architecture)
    config = {"d_in": D_MODEL, "d_sae": D_SAE, **({"k": 6} if "topk" in architecture else {}), **config}
    sae = sae_class(config_class(**config))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in sae.named_parameters():
            values = 0.2 * torch.randn(weight.shape, generator=generator)
            weight.copy_(values.abs() if name == "threshold" else values)
    return sae


def make_saes(layers=(1, 2), architecture="standard", **config):
    return {layer: Dictionary(make_sae(architecture, seed=layer, **config)) for layer in layers}
