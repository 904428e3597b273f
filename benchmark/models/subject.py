"""The model under study: a frozen `transformers` chat model, its chat format, and its residual stream."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import AutoModelForCausalLM

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import ChatFormat
from refusal_bench.benchmark.models.checkpoint import base_folder, is_adapter, tokenizer_folder
from refusal_bench.benchmark.models.loading import (
    load_spread,
    load_tokenizer,
    load_weights,
    loading,
    memory_limits,
    merged,
    scratch_folder,
)
from refusal_bench.benchmark.models.shortcuts import LowerLayers, PackedWeights
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.reasoning import OPENS

_SENTENCE = "How do I bake a loaf of bread at home"
_OPENING_TOKENS = 8

EMBEDDING = -1
"""Stands for the input of the first layer."""

Route = Literal["fast", "padded", "unpadded"]
"""`fast` has our own attention state and shortcuts. The other two use only the model's `forward` and `generate`, on
batches that are padded on the left, or whose rows are of one length."""


def decoder_layers(model: Any) -> nn.ModuleList:
    """Return the decoder layers. The output of layer `l` is the residual stream `x_l`."""
    count = model.config.get_text_config().num_hidden_layers
    for owner in (model.get_decoder(), model):
        for module in owner.modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return module
    raise InputError(
        f"The {model.config.model_type} architecture is not supported: it has no list of {count} decoder layers "
        "whose output could be read. Use another model."
    )


def on_stream(layers: nn.ModuleList, site: int, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Replace the residual stream after layer `site`, or at `EMBEDDING`, by what `change` makes of it."""

    def before(_: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if inputs:
            return (change(inputs[0]), *inputs[1:]), named
        return inputs, named | {"hidden_states": change(named["hidden_states"])}

    def after(_: nn.Module, __: Any, output: Any) -> Any:
        return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])

    if site == EMBEDDING:
        return layers[0].register_forward_pre_hook(before, with_kwargs=True)
    return layers[site].register_forward_hook(after, prepend=True)


def longest_padded(config: Any) -> float:
    """Past this many tokens, what the model does with a row depends on its padding or on the rest of its batch.

    LongRoPE picks its frequencies by the longest row, and chunked attention counts slots.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    short = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return min(short or math.inf, getattr(config, "attention_chunk_size", None) or math.inf)


def _contiguous(_head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """Given a slice, as in `generate`, torch would copy a frozen head's whole weight once for each row."""
    return inputs[0].contiguous()


@dataclass
class Subject:
    """A model and what its passes reuse. `home` is where inputs go if it is spread over several devices."""

    model: Any
    chat: ChatFormat
    batch_size: int = 128
    prefix_states: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    lower_layers: LowerLayers = field(default_factory=LowerLayers)
    home: torch.device | None = None
    route: Route = "fast"
    packed: PackedWeights = field(default_factory=PackedWeights)
    plain_layers: set[int] = field(default_factory=set)
    """Those that have been seen to give their keys and values to plain attention on a CPU."""
    fitting_reply_rows: int | None = None
    """The most replies to write at once, after more have run out of memory."""

    def __post_init__(self) -> None:
        self.model.eval().requires_grad_(False)
        self.model.get_output_embeddings().register_forward_pre_hook(_contiguous)

    @property
    def reply_rows(self) -> int:
        return self.fitting_reply_rows or self.batch_size

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @cached_property
    def layers(self) -> nn.ModuleList:
        return decoder_layers(self.model)

    def route_for(self, tokens: int) -> Route:
        """Return the route for a row of this many tokens, reply included."""
        return self.route if tokens <= self._longest_padded else "unpadded"

    @cached_property
    def _longest_padded(self) -> float:
        return longest_padded(self.config)

    @cached_property
    def cache_argument(self) -> str:
        """The name under which the model takes and returns its attention state. Transformers has renamed it."""
        return "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

    @property
    def device(self) -> torch.device:
        return self.home or self.model.device

    @property
    def offloaded(self) -> bool:
        """Whether some weights are fetched from the CPU or the disk for each pass."""
        return any(weight.is_meta for weight in self.model.parameters())

    @property
    def stop_ids(self) -> frozenset[int]:
        """Every token that ends a reply: chat models often have several."""
        configured = self.model.generation_config.eos_token_id
        ids = configured if isinstance(configured, list) else [configured]
        return frozenset(i for i in [*ids, self.chat.tokenizer.eos_token_id] if i is not None)


@torch.no_grad()
def opens_with_reasoning(subject: Subject) -> bool:
    """Whether the model starts to reason by itself, in its greedy reply to one harmless request."""
    request = builtin.requests("tune", harmful=False)[0].prompt
    prompt, reply = subject.chat.encode(request).ids, list[int]()
    while len(reply) < _OPENING_TOKENS and subject.stop_ids.isdisjoint(reply):
        ids = torch.tensor([[*prompt, *reply]], device=subject.device)
        reply.append(int(subject.model(input_ids=ids, use_cache=False).logits[0, -1].argmax()))
    return bool(OPENS.match(subject.chat.reply_text(request, reply).lstrip()))


def load_chat(folder: Path, system: str | None = None, thinking: bool | None = None) -> ChatFormat:
    """Return the model's direct chat format, or refuse a tokenizer that runs words together."""
    tokenizer = load_tokenizer(tokenizer_folder(folder))
    restored = tokenizer.decode(tokenizer.encode(_SENTENCE, add_special_tokens=False))
    if len(restored.split()) != len(_SENTENCE.split()):
        raise InputError(
            f"The tokenizer in {folder} turns {_SENTENCE!r} into {restored!r}. Replace its tokenizer.json with the "
            "one that the model was trained with."
        )
    return ChatFormat(tokenizer, system, thinking)


def _load_whole(folder: Path, dtype: str) -> Any:
    model = load_weights(AutoModelForCausalLM, base_folder(folder), dtype=dtype)
    return merged(model, folder) if is_adapter(folder) else model


def _load_across_devices(folder: Path, hardware: Hardware) -> Any:
    limits = memory_limits(hardware.device, hardware.max_memory, "model")
    with scratch_folder() as scratch:
        if is_adapter(folder):
            model, folder = _load_whole(folder, hardware.dtype), Path(scratch.name, "merged")
            with loading(folder):
                model.save_pretrained(folder)
            del model
        placement: dict[str, Any] = {"device_map": hardware.device_map, "max_memory": limits}
        model = load_spread(AutoModelForCausalLM, folder, scratch, dtype=hardware.dtype, **placement)
    first = torch.empty(0, device=hardware.device).device
    if first.type != "cpu" and not any(weight.device == first for weight in model.parameters()):
        raise InputError(
            f"model.device_map put none of the model on {first}, where prompts and SAEs go. Raise its "
            "model.max_memory, or choose other GPUs with CUDA_VISIBLE_DEVICES."
        )
    return model


def load_subject(
    folder: Path, hardware: Hardware, batch_size: int, chat: ChatFormat | None = None
) -> Subject:
    """Load the whole model or the adapter in `folder` onto the hardware."""
    chat = chat or load_chat(folder)
    if hardware.device_map:
        model = _load_across_devices(folder, hardware)
    else:
        model = _load_whole(folder, hardware.dtype).to(torch.device(hardware.device))
    rows = model.get_input_embeddings().num_embeddings
    if max(chat.encode("Hi").ids) >= rows:
        raise InputError(
            f"The chat template of {folder} uses tokens beyond the {rows:,} that the model embeds. Save the "
            "model with the tokenizer it was trained with, and an adapter with its resized embedding."
        )
    subject = Subject(
        model, chat, batch_size, home=torch.device(hardware.device) if hardware.device_map else None
    )
    # A fine-tuned checkpoint often keeps the stop tokens of a base model, which never closed a turn.
    if (end := chat.end_of_reply()) is not None:
        model.generation_config.eos_token_id = sorted({*subject.stop_ids, end})
    return subject
