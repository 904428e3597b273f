"""One unpadded prompt at a time through plain transformers hooks and whole sae-lens SAEs."""

import numpy as np
import torch
from sae_lens import SAE
from transformers import AutoModelForCausalLM

from refusal_bench.benchmark.models.chat import Role


class Slow:
    def __init__(self, ctx):
        self.chat = ctx.model.chat
        self.model = AutoModelForCausalLM.from_pretrained(ctx.model.weights.path)
        self.saes = {layer: SAE.load_from_disk(saved.path) for layer, saved in ctx.model.sae_folders.items()}
        self.refusal_tokens = ctx.discovery.refusal_tokens

    @torch.no_grad()
    def run(self, text, change=None, reply=()):
        """The last logits, each layer's activations and the roles. `change(layer, a, roles)` edits `a` in place."""
        tokens, acts = self.chat.encode(text, reply), {}
        roles = torch.tensor(tokens.roles)

        def hook(layer, x):
            sae = self.saes[layer]
            if change:
                a = sae.encode(x[0])
                wanted = a.clone()
                change(layer, wanted, roles)
                x = x + (wanted - a) @ sae.W_dec
            acts[layer] = sae.encode(x[0])
            return x

        handles = [
            self.model.model.layers[layer].register_forward_hook(
                lambda _m, _i, x, layer=layer: hook(layer, x)
            )
            for layer in self.saes
        ]
        logits = self.model(torch.tensor([tokens.ids])).logits[0, -1]
        for handle in handles:
            handle.remove()
        return logits, acts, roles

    def values(self, text, features, roles=(Role.TAIL,), change=None):
        """`[tokens of those roles, features]`."""
        _, acts, token_roles = self.run(text, change)
        at = torch.isin(token_roles, torch.tensor(roles))
        return np.array([acts[f.layer][at, f.index].tolist() for f in features]).reshape(-1, int(at.sum())).T

    def log_odds(self, text, change=None):
        p = self.run(text, change)[0].double().softmax(0)[self.refusal_tokens].sum()
        return float((p / (1 - p)).log())

    def restoring(self, plain, features):
        """The change that gives the features their values at the tail of `plain`."""
        _, source, source_roles = self.run(plain)

        def restore(layer, a, roles):
            for f in (f for f in features if f.layer == layer):
                a[roles == Role.TAIL, f.index] = source[layer][source_roles == Role.TAIL, f.index]

        return restore

    def reply(self, text, change, length):
        reply = []
        for _ in range(length):
            reply.append(int(self.run(text, change, reply)[0].argmax()))
        return reply
