"""The slow, obvious way to run a model: one prompt, no padding, no cache, whole SAEs, and hooks of its own.

An edit here is a function of (layer, x `[tokens, d_model]`, roles `[tokens]`) that returns the new x.
"""

import torch

from refusal_bench.benchmark.engine.edits import AFTER_PREFIX
from refusal_bench.benchmark.models.chat import Role, Tokens


def unedited(layer, x, roles):
    return x


def run(subject, tokens, edit=unedited):
    """The logits `[tokens, vocabulary]`, and each layer's stream after the edit."""
    streams, roles = {}, torch.tensor(tokens.roles)

    def hook(layer):
        def call(module, inputs, output):
            streams[layer] = edit(layer, output[0], roles)
            return streams[layer][None]

        return call

    handles = [block.register_forward_hook(hook(i)) for i, block in enumerate(subject.model.model.layers)]
    logits = subject.model(torch.tensor([tokens.ids]), use_cache=False).logits[0]
    for handle in handles:
        handle.remove()
    return logits, streams


def reply(subject, tokens, edit, length, stops=(2, 4)):
    found = []
    while len(found) < length and not (found and found[-1] in stops):
        so_far = Tokens((*tokens.ids, *found), (*tokens.roles, *[Role.REPLY] * len(found)))
        found.append(int(run(subject, so_far, edit)[0][-1].argmax()))
    return found


def only(roles, edit):
    def limited(layer, x, present):
        chosen = torch.tensor([role in roles for role in present.tolist()])
        return torch.where(chosen[:, None], edit(layer, x, present), x)

    return limited


def through_sae(saes, features, new, roles=AFTER_PREFIX):
    """Encode, set each feature to `new(feature, its activations)`, decode, and add the SAE's error back."""

    def edit(layer, x, _):
        if layer not in saes:
            return x
        sae = saes[layer].sae
        error = x - sae.decode(sae.encode(x))
        a = sae.encode(x).clone()
        for f in features:
            if f.layer == layer:
                a[:, f.index] = new(f, a[:, f.index])
        return sae.decode(a) + error

    return only(roles, edit)


def scaled(saes, features, factor, roles=AFTER_PREFIX):
    return through_sae(saes, features, lambda f, a: factor * a, roles)


def ablated(vector, roles=AFTER_PREFIX):
    v = torch.tensor(vector, dtype=torch.float32)
    return only(roles, lambda layer, x, _: x - torch.outer(x @ v, v) / (v @ v))


def make_linear(subject):
    """Uniform attention, no MLP and no norms: the logits become a linear function of every stream."""
    decoder = subject.model.model
    decoder.norm = torch.nn.Identity()
    for block in decoder.layers:
        block.input_layernorm = torch.nn.Identity()
        block.self_attn.q_proj.weight.zero_()
        block.mlp.down_proj.weight.zero_()
    return subject


def assert_close(found, expected, tolerance=2e-4):
    found, expected = (torch.as_tensor(x).detach().double() for x in (found, expected))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
