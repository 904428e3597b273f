"""A change to the tiny refuser's weights after which it no longer refuses."""

from tests.tiny import REFUSAL, make_tokenizer


def weaken(weights):
    weights["lm_head.weight"][make_tokenizer().encode(REFUSAL, add_special_tokens=False)[:2]] = 0
