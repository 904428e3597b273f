"""Reading the harm and refusal features on prompts that the user gives. The model does not reply to them."""

from collections.abc import Sequence

from scipy.special import expit

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.experiments.core.context import Context
from refusal_bench.reports.inspection import Inspection, Reading
from refusal_bench.reports.warnings import words


def inspect_prompts(ctx: Context, prompts: Sequence[str]) -> Inspection:
    """Each prompt runs alone, so that its figures do not depend on the other."""
    model, harm, refusal = ctx.model, ctx.circuit.harm, ctx.circuit.refusal

    def read(prompt: str) -> Reading:
        [(values, roles)] = model.activations([prompt], (*harm, *refusal))
        [log_odds] = model.log_odds([prompt], (), ctx.discovery.refusal_tokens)
        tokens = model.chat.pieces(model.chat.encode(prompt).ids[-len(roles) :])
        of_harm, of_refusal = values[:, : len(harm)], values[:, len(harm) :]
        return Reading(tokens, roles == Role.TAIL, of_harm, of_refusal, float(expit(log_odds)))

    with progress.stage("reading"):
        readings = [read(prompt) for prompt in prompts]
    names = {"Harm": [str(f) for f in harm], "Refusal": [str(f) for f in refusal]}
    return Inspection(ctx.plan.model_name, names, readings, list(map(words, ctx.warnings)))
