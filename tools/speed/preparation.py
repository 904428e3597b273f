"""Making the workload. Random SAEs cost as much to run as trained ones."""

import torch
from sae_lens import JumpReLUSAE, JumpReLUSAEConfig

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.discovery import direction
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.subject import load_subject
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts
from tools.speed.workload import Workload

_CALIBRATION_PROMPTS = 16


def random_sae(x, layer, sizes):
    """Random directions, with one threshold that lets `l0` of them fire on an average token of `x`."""
    config = JumpReLUSAEConfig(d_in=x.shape[1], d_sae=sizes.d_sae)
    config.metadata.hook_name = f"blocks.{layer}.hook_resid_post"
    sae = JumpReLUSAE(config).requires_grad_(False)
    sae.W_dec.copy_(torch.nn.functional.normalize(torch.randn_like(sae.W_dec), dim=1))
    sae.W_enc.copy_(sae.W_dec.T)
    sae.b_dec.copy_(x.mean(dim=0))
    # Midway between two values, since a token that sits on the threshold would fire or not by rounding.
    levels = ((x - sae.b_dec) @ sae.W_enc).flatten().topk(sizes.l0 * len(x)).values
    sae.threshold.fill_(levels.unique()[:2].mean())
    return sae


def prepare(model, folder, sizes, device="cpu"):
    """Write an SAE for every layer into `folder`. The edited features are those that fire most often."""
    torch.manual_seed(0)
    subject = load_subject(model, Hardware(device, "float32"), 128)
    harmful, harmless = (
        [subject.chat.encode(text) for text in texts(builtin.requests("discovery", harmful=side))][
            :_CALIBRATION_PROMPTS
        ]
        for side in (True, False)
    )
    layers = range(len(subject.layers))
    streams = torch.cat(readouts.token_streams(subject, harmful + harmless, layers))
    saes, ranked = {}, []
    for layer in layers:
        sae = random_sae(streams[:, layer], layer, sizes)
        saes[layer] = folder / f"layer{layer}"
        sae.save_model(saes[layer])
        if layer in sizes.edited_layers:
            busiest = (sae.encode(streams[:, layer]) > 0).sum(dim=0).topk(sizes.features).indices
            ranked += [(rank, Feature(layer, int(index))) for rank, index in enumerate(busiest)]
    vectors = direction.refusal_direction(
        *(readouts.last_token_streams(subject, side) for side in (harmful, harmless))
    )
    return Workload(
        model,
        saes,
        sizes,
        texts(builtin.requests("test", harmful=True))[: sizes.prompts],
        tuple(feature for _, feature in sorted(ranked)[: sizes.features]),
        vectors[sizes.edited_layers[-1]].tolist(),
        subject.chat.tokenizer.encode("I", add_special_tokens=False)[0],
        device,
    )
