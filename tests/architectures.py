"""A tiny random model of every chat family that transformers ships, made by shrinking its default config."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from refusal_bench.benchmark.models.chat import ChatFormat
from refusal_bench.benchmark.models.subject import Subject
from tests import tiny

_NOT_CHAT = """
    bart bert bert-generation big_bird bigbird_pegasus blenderbot blenderbot-small blt camembert cpmant ctrl
    data2vec-text electra ernie gemma4_assistant gemma4_unified_assistant git got_ocr2 marian mbart megatron-bert
    moshi moss_transcribe_diarize musicgen musicgen_melody mvp openai-gpt pegasus plbart prophetnet reformer rembert
    roberta roberta-prelayernorm roc_bert roformer trocr whisper xlm xlm-roberta xlm-roberta-xl xlnet xmod
"""
"""Encoders, decoders of other modalities, draft heads and models from before chat."""
_WRAPPERS = """
    dots3_note emu3 fuyu gemma3 gemma3n gemma4 gemma4_unified gpt-sw3 llama4 mllama phi4_multimodal qwen3_5
    qwen3_5_moe qwen4_exp
"""
"""Multimodal wrappers and aliases of language models that are listed by themselves."""
CHAT = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in (_NOT_CHAT + _WRAPPERS).split()]

_SIZES = {
    64: """intermediate_size ffn_dim ffn_hidden_size dff intermediate_size_mlp dense_intermediate_size
        mamba_d_ssm""",
    32: "hidden_size n_embd d_model word_embed_proj_dim embedding_dim attention_hidden_size lru_width",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank mamba_chunk_size chunk_size""",
    8: """head_dim kv_channels global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim mamba_n_heads mamba_num_heads mamba_d_state
        ssm_state_size state_size hidden_size_per_layer_input laurel_rank rotary_dim swa_head_dim""",
    4: """num_hidden_layers n_layer n_layers num_layers num_blocks num_attention_heads n_head n_heads attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads
        linear_num_heads index_n_heads swa_num_attention_heads""",
    2: """num_key_value_heads num_experts_per_tok moe_k moe_topk num_experts_per_token top_k_experts
        swa_num_key_value_heads""",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_MIXED = ["linear_attention", "full_attention"] * 2
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_OWN = {
    "granitemoehybrid": {"layer_types": _MIXED},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": [64] * 4},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": tiny.D_MODEL, "ffn_hidden_size": tiny.D_MODEL},
    },
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16, "shared_experts_intermediate_size": 16},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 64,
        "indexer_compress_ratio": 2,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "zamba": {"attention_head_dim": 16, "attention_hidden_size": 64},
    "zamba2": {
        "attention_head_dim": 16,
        "attention_hidden_size": 64,
        "mamba_headdim": 8,
        "hybrid_layer_ids": [1, 3],
    },
    "zaya": {"num_experts_per_tok": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def settings(name):
    default = AutoConfig.for_model(name).to_dict()
    small = {
        key: _SMALL[key] for key, value in default.items() if key in _SMALL and not isinstance(value, list)
    }
    if "kv_lora_rank" in default:
        small["num_key_value_heads"] = 4
    depth = default.get("num_hidden_layers")
    for key, value in default.items():
        if isinstance(value, list) and len(value) == depth:
            kinds = list(dict.fromkeys(value))
            small[key] = [_SMALL.get(key, kind) for kind in kinds * tiny.LAYERS][: tiny.LAYERS]
    vocabulary = dict.fromkeys(default.keys() & {"vocab_size", "vocab_size_per_layer_input"}, 1500)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 4}
    return small | vocabulary | tokens | {"initializer_range": 0.2} | _OWN.get(name, {})


def make(name, **changes):
    config = AutoConfig.for_model(name, **settings(name) | changes)
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() < 30_000_000
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if name == "afmoe":  # Its router starts at zero, and each device breaks the ties in its own way.
        for key, weight in model.named_parameters():
            if key.endswith("router.gate.weight"):
                torch.nn.init.normal_(weight)
    return Subject(model, ChatFormat(tiny.make_tokenizer()))


def longrope(short):
    """Phi-3's settings for a context whose frequencies change past `short` tokens."""
    own = {"original_max_position_embeddings": short}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    return own | {"max_position_embeddings": 512, "rope_parameters": rope | own}
