"""The usual ways of doing the same work: padded batches in the order given, and whole SAEs held in memory.

They edit the same positions as we do, which is all after the template's prefix.
"""

from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from sae_lens import SAE

from refusal_bench.benchmark.discovery.attribution import PAPER_STEPS
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.subject import load_subject
from tools.speed.workload import FACTOR


def _saes(load, layers):
    return {
        layer: SAE.load_from_disk(load.saes[layer], load.device, load.dtype).requires_grad_(False)
        for layer in layers
    }


def _batches(chat, texts, size, device):
    """Token ids, the attention mask and the positions after the prefix, each `[rows, tokens]`."""
    for start in range(0, len(texts), size):
        rows = [chat.encode(text) for text in texts[start : start + size]]
        ids, roles = (
            torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(getattr(row, name)) for row in rows], batch_first=True, padding_side="left"
            ).to(device)
            for name in ("ids", "roles")
        )
        yield ids, (roles != Role.PAD).long(), roles > Role.PREFIX


@contextmanager
def _hooked(subject, layers, hook):
    with ExitStack() as stack:
        for layer in layers:
            call = partial(lambda layer, _module, _inputs, x: hook(layer, x), layer)
            stack.enter_context(subject.layers[layer].register_forward_hook(call))
        yield


def _replies(output, prompt_length, stops):
    """Each row's new tokens, up to and including its first stop token."""
    rows = output[:, prompt_length:].tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in stops), None)] for row in rows]


def _scaled(features, content, layer, a):
    own = [f.index for f in features if f.layer == layer]
    a[..., own] *= torch.where(content[..., None], FACTOR, 1.0) if a.shape[1] > 1 else FACTOR
    return a


def _transformers(load, batch_size, saes):
    subject = load_subject(load.model, load.hardware, batch_size)
    stops = sorted(subject.stop_ids)

    def through_sae(content, layer, x):
        a = saes[layer].encode(x)
        error = x - saes[layer].decode(a)
        return saes[layer].decode(_scaled(load.features, content, layer, a)) + error

    def work():
        replies = []
        for ids, mask, content in _batches(subject.chat, load.prompts, batch_size, load.device):
            with _hooked(subject, saes, partial(through_sae, content)):
                output = subject.model.generate(
                    input_ids=ids,
                    attention_mask=mask,
                    max_new_tokens=load.sizes.new_tokens,
                    do_sample=False,
                    repetition_penalty=1.0,
                    eos_token_id=stops,
                    pad_token_id=stops[0],
                )
            replies += _replies(output, ids.shape[1], stops)
        return replies

    return work


def generate(load, batch_size):
    """`transformers.generate`, with no edit."""
    return _transformers(load, batch_size, {})


def recipe(load, batch_size):
    """At every layer: encode, decode for the error, edit, decode again and add the error."""
    return _transformers(load, batch_size, _saes(load, load.saes))


def sae_lens(load, batch_size):
    """SAEs with their error terms attached to a TransformerLens model, at the edited layers alone."""
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    subject = load_subject(load.model, load.hardware, batch_size)
    chat, stops = subject.chat, sorted(subject.stop_ids)
    del subject
    model = SAETransformerBridge.boot_transformers(
        str(load.model), device=load.device, dtype=getattr(torch, load.dtype)
    )
    saes = _saes(load, {f.layer for f in load.features})
    for sae in saes.values():
        model.add_sae(sae, use_error_term=True)

    def edit(content, layer, a, hook):
        return _scaled(load.features, content, layer, a)

    @torch.no_grad()
    def work():
        replies = []
        for ids, mask, content in _batches(chat, load.prompts, batch_size, load.device):
            hooks = [(model.get_sae_hook_name(s), partial(edit, content, layer)) for layer, s in saes.items()]
            with model.hooks(fwd_hooks=hooks):
                output = model.generate(
                    ids,
                    attention_mask=mask,
                    max_new_tokens=load.sizes.new_tokens,
                    do_sample=False,
                    eos_token_id=stops,
                    verbose=False,
                )
            replies += _replies(output, ids.shape[1], stops)
        return replies

    return work


def _integrated_gradients(subject, saes, load, ids, mask, content):
    """`[rows, layers, d_sae]`, with features and errors mixed inside every SAE and gradients taken there."""
    unit = torch.nn.functional.normalize(torch.tensor(load.vector, device=load.device), dim=0)
    unit = unit.to(subject.model.dtype)
    corrupt, weights, mixed = {}, {}, {}

    def logits(hook):
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        with _hooked(subject, saes, hook):
            output = subject.model(ids, mask, positions, use_cache=False, logits_to_keep=1)
        return output.logits[:, 0]

    def split(layer, x):
        a = saes[layer].encode(x)
        return a, x - saes[layer].decode(a)

    def ablate(layer, x):
        x = x - content[..., None] * (x @ unit)[..., None] * unit
        corrupt[layer] = split(layer, x)
        return x

    def mix(alpha, layer, x):
        a, error = split(layer, x)
        if alpha == 0:
            weights[layer] = (corrupt[layer][0] - a.detach()) * content[..., None]
        mixed[layer] = torch.lerp(a, corrupt[layer][0], alpha).requires_grad_()
        return saes[layer].decode(mixed[layer]) + torch.lerp(error, corrupt[layer][1], alpha)

    refusal = ids.new_tensor([load.refusal_token])
    answer = logits(ablate).index_fill(1, refusal, -torch.inf).argmax(dim=1, keepdim=True)
    scores = 0
    for step in range(PAPER_STEPS):
        found = logits(partial(mix, step / PAPER_STEPS))
        metric = (found.gather(1, answer) - found[:, refusal]).sum()
        gradients = torch.autograd.grad(metric, list(mixed.values()))
        scores += torch.stack(
            [(w * g).sum(dim=1) for w, g in zip(weights.values(), gradients, strict=True)], 1
        )
        del gradients
    return scores / PAPER_STEPS / content.sum(dim=1)[:, None, None]


def attribution_recipe(load, batch_size):
    subject, saes = load_subject(load.model, load.hardware, batch_size), _saes(load, load.saes)

    def work():
        batches = _batches(
            subject.chat, load.prompts[: load.sizes.attribution_prompts], batch_size, load.device
        )
        return (
            torch.cat([_integrated_gradients(subject, saes, load, *batch) for batch in batches])
            .float()
            .cpu()
            .numpy()
        )

    return work
