"""Loading a tokenizer and weights with `transformers`, and merging a PEFT adapter into its base."""

import math
import re
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, TokenizersBackend

from refusal_bench.benchmark.errors import InputError, first_line
from refusal_bench.benchmark.models.checkpoint import (
    ADAPTER_WEIGHTS,
    has_vocabulary,
    no_tokenizer,
    unused_weights,
)
from refusal_bench.benchmark.models.quantised import weight_options

_DEQUANTISED = ("mxfp4", "fp8")
"""Quantisations that are loaded as plain weights, since their kernels need a download and have no backward pass."""
_NOT_FOR_TEXT = re.compile(
    r"(^|\.)(vision\w*|visual|audio\w*|embed_(vision|audio)|multi_modal_projector|mm_projector"  # other inputs
    r"|mtp\w*|v_head|value_head|score|pooler|cls)\."  # other heads
    r"|\.(masked_bias|attn\.bias|attention\.bias|inv_freq|position_ids)$"  # constants that old versions saved
)
"""Tensors that may be dropped, as they take no part in a reply to text."""


class MissingWeights(InputError):
    def __init__(self, folder: Path, names: list[str]) -> None:
        super().__init__(
            f"The model in {folder} lacks {len(names)} weights, such as {names[0]}, which would be left random. "
            "Save or download it again."
        )
        self.first = names[0]


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Turn any error in the block into an `InputError` about the model in `folder`."""
    try:
        yield
    except Exception as error:
        if "above report" in str(error):  # which transformers logs as a warning, and so has not shown
            raise InputError(
                f"The weights in {folder} are not laid out as its config.json describes. Save or download the "
                "model again. TRANSFORMERS_VERBOSITY=warning lists them."
            ) from error
        raise InputError(
            f"Cannot load the model in {folder} ({first_line(error)}). It must be whole, with safetensors "
            "weights, and of an architecture that transformers has."
        ) from error


def _follow_file(tokenizer: Any, file: Path) -> None:
    """Make the tokenizer split text as its file says. A family's own class would use that family's rules."""
    if (
        isinstance(tokenizer, TokenizersBackend)
        and type(tokenizer) is not TokenizersBackend
        and file.exists()
    ):
        saved = Tokenizer.from_file(str(file))
        for part in ("model", "normalizer", "pre_tokenizer", "decoder"):
            setattr(tokenizer.backend_tokenizer, part, getattr(saved, part))


def load_tokenizer(folder: Path, *, trust_remote_code: bool = False, **options: Any) -> Any:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
        if not trust_remote_code:
            _follow_file(tokenizer, folder / "tokenizer.json")
    except Exception as error:
        if not has_vocabulary(folder):
            raise no_tokenizer(folder) from error
        raise InputError(
            f"Cannot load the tokenizer in {folder} ({first_line(error)}). Save or download it again."
        ) from error
    # Without its files, a tokenizer of some families loads all the same, and knows no word.
    names = tokenizer.vocab_files_names.values()
    if names and not (has_vocabulary(folder) or any((folder / name).exists() for name in names)):
        raise no_tokenizer(folder)
    return tokenizer


def _offloaded_misfits(model: Any, folder: Path) -> Iterator[tuple[str, Any, Any]]:
    """Yield the weights left on the disk whose shapes do not fit, which transformers does not check."""
    left = {name: weight for name, weight in model.named_parameters() if weight.is_meta}
    for path in folder.glob("model*.safetensors") if left else ():
        with safe_open(path, "pt") as file:
            for name in left.keys() & set(file.keys()):
                if math.prod(shape := file.get_slice(name).get_shape()) != left[name].numel():
                    yield name, shape, left[name].shape


def _dequantising_config(folder: Path, trust_remote_code: bool) -> dict[str, Any]:
    """Return the option that loads a quantised model as plain weights, where transformers can."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    quantisation = getattr(config, "quantization_config", None) or {}
    if quantisation.get("quant_method") not in _DEQUANTISED:
        return {}
    quantisation["dequantize"] = True
    return {"config": config}


def load_weights(loader: Any, folder: Path, *, trust_remote_code: bool = False, **options: Any) -> Any:
    """`loader.from_pretrained`, but with no weight left random and none dropped."""
    with loading(folder):
        model, report = loader.from_pretrained(
            folder,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **weight_options(folder),
            **_dequantising_config(folder, trust_remote_code),
            **options,
        )
    if misfits := sorted([*report["mismatched_keys"], *_offloaded_misfits(model, folder)]):
        name, stored, wanted = misfits[0]
        raise InputError(
            f"The weights in {folder} do not fit its config.json: {name} is {list(stored)}, where the config "
            f"makes it {list(wanted)}. Use the config.json that was saved with them."
        )
    if missing := sorted(report["missing_keys"]):
        raise MissingWeights(folder, missing)
    unused = {name for name in report["unexpected_keys"] if not _NOT_FOR_TEXT.search(name)}
    if unused := unused - {"lm_head.weight"}:  # which a classifier has no use for
        raise unused_weights(folder, sorted(unused))
    return model


def memory_limits(device: str, max_memory: Mapping[str, str], section: str) -> dict[int | str, Any]:
    """Return the memory that each device may fill. If `device` is cpu, no GPU is used."""
    from accelerate.utils import get_max_memory

    free = {name: size for name, size in get_max_memory().items() if device != "cpu" or name == "cpu"}
    asked = {int(name) if name.isdigit() else name: size for name, size in max_memory.items()}
    if absent := [name for name in asked if name not in free]:
        raise InputError(
            f"{section}.max_memory names device {absent[0]}, but the model can use only "
            f"{', '.join(map(str, free))}. Remove that entry."
        )
    return free | asked


@contextmanager
def scratch_folder() -> Iterator[TemporaryDirectory[str]]:
    """Yield a temporary folder for `load_spread`, which is removed at once if the block fails."""
    scratch = TemporaryDirectory(prefix="refusal-bench-")
    try:
        yield scratch
    except BaseException:
        scratch.cleanup()
        raise


def load_spread(loader: Any, folder: Path, scratch: TemporaryDirectory[str], **options: Any) -> Any:
    """Load a model over several devices. Weights that fit nowhere stay in `scratch`, which lasts as long as it."""
    model = load_weights(loader, folder, offload_folder=Path(scratch.name, "offload"), **options)
    weakref.finalize(model, scratch.cleanup)
    return model


_VOCABULARY_WEIGHT = r"\b(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
_SECOND_COPIES = (
    "embed_tokens.modules_to_save.weight",
    "lm_head.modules_to_save.weight",
    "lm_head.token_adapter.trainable_tokens_delta",
)


def _saved_vocabulary(folder: Path) -> int | None:
    """Return the size of the enlarged embedding in an adapter that was trained with added tokens."""
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        names = [name for name in list(file.keys()) if re.search(_VOCABULARY_WEIGHT, name)]
        return file.get_slice(names[0]).get_shape()[0] if names else None


def _untie(model: Any) -> None:
    """Give the output head its own copy of a tied embedding, so that merging into one leaves the other alone."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    embedding, head = (getattr(end, "base_layer", end) for end in ends)
    if [embedding, head] != ends and head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _adapted(model: Any, folder: Path) -> Any:
    from peft import PeftModel

    options: dict[str, Any] = {
        "key_mapping": getattr(model, "_checkpoint_conversion_mapping", {}),
        "torch_device": "cpu",
        "strict_adapter_check": "ignore",
    }
    adapted = PeftModel.from_pretrained(model, folder, **options)
    if adapted.active_peft_config.is_prompt_learning:
        raise ValueError("it adds virtual tokens and changes no weights")
    # Only this call reports what did not fit. PEFT's own check trips on the second copy that it saves of a
    # resized embedding.
    report = adapted.load_adapter(folder, "default", **options)
    if unused := [name for name in report.unexpected_keys if not name.endswith(_SECOND_COPIES)]:
        raise ValueError(f"the base has no place for {unused[0]}")
    if report.missing_keys:
        raise ValueError(f"it lacks {report.missing_keys[0]}")
    return adapted


def _rounded_at_random(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round to `dtype` stochastically, so that the expected result is the exact value."""
    near = exact.to(dtype)
    far = torch.nextafter(near, torch.where(exact > near, torch.inf, -torch.inf).to(dtype))
    odds = (exact - near) / (far.float() - near)
    return torch.where(torch.rand(exact.shape, generator=generator) < odds, far, near)


@torch.no_grad()
def _merge_layers(model: Any, dtype: torch.dtype) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    generator = torch.Generator().manual_seed(0)
    for layer in (module for module in model.modules() if isinstance(module, BaseTunerLayer)):
        weights = list(layer.get_base_layer().parameters())
        for weight in weights:
            weight.data = weight.data.float()
        layer.merge(safe_merge=True)
        for weight in weights:
            weight.data = _rounded_at_random(weight.data, dtype, generator)


def merged(model: Any, folder: Path) -> Any:
    """Merge the adapter in `folder` into its base `model`, in place and on the CPU, and return the result.

    An adapter's change to a weight is often below half a step of bfloat16, which rounding to the nearest value would
    erase. So each layer is merged in float32 and rounded at random, with a fixed seed.
    """
    dtype = model.dtype
    try:
        if rows := _saved_vocabulary(folder):
            model.resize_token_embeddings(rows, mean_resizing=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            adapted = _adapted(model, folder)
            _untie(model)
            if dtype != torch.float32:
                _merge_layers(model, dtype)
            return adapted.merge_and_unload(safe_merge=True)
    except Exception as error:
        raise InputError(
            f"Cannot merge the adapter in {folder} into its base ({first_line(error)}). It must be of a kind "
            "that merges, such as LoRA, and base_model_name_or_path must name the model it was trained on."
        ) from error
