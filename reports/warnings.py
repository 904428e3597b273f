"""The words for each warning that a run can raise. A warning is a code and its fields until it is shown."""

from refusal_bench.tracking.records import Note

POOR_SAE = {"sae_poor", "sae_misses_direction", "sae_low_variance", "sae_wrong_density"}
"""The codes that say an SAE failed its check of quality."""

_WORDS = {
    # The prompts
    "rows_left_out": "Rows left out ({reason}): {count}.",
    "test_set_cut": "Only {size} of the {count} {side} test requests of {dataset} are tested, as {setting} is {size}.",
    "near_copies": "The {count} {requests} count as {cases} in n and in intervals, since some are near-copies. "
    "All are tested.",
    "finished_prefills": "The assistant's last turns in {dataset} end like finished replies, so they are left "
    "out. Set data.prefills=true to have the model continue them.",
    "few_refused_to_choose_on": "The model refuses {refused} of the {requests} harmful validation requests, so "
    "choices rest on fewer than {wanted}. Give data.harmful more requests that it refuses, and raise "
    "data.validation_size.",
    # The model
    "slow_route": "This model is run on the {route} route, by its own forward and generate, which is slower and "
    "changes no figure. On it, the {tried} {fault}.",
    "unfinished_replies": "Some replies end inside their reasoning, and are in no refusal rate. Set {setting}.",
    "baseline_only": "{reason} This run has the baseline alone.",
    "no_gradients": "This model has no true backward pass: {fault}. So no feature was attributed, and this run has "
    "only the figures that need none. For the rest, audit an unquantised copy.",
    # The direction and the features
    "no_direction_at_layers": "There is no refusal direction at layer {layers}: harmful and harmless prompts end "
    "with the same stream there. The search covers the other layers.",
    "no_layer_qualified": "No layer's direction both stayed within the KL budget and raised refusal when added. "
    "Layer {layer}, whose ablation gave most answers, is used all the same.",
    "few_features": "{method} found {found} features that qualify, not {wanted}.",
    "small_categories": "These harm categories have under {needed} usable prompts, and get no harm features of "
    "their own: {categories}.",
    "no_categories": "Fewer than two harm categories can be compared, so there are no harm features, and the "
    "global cossim_ap set stands for the refusal features.",
    "relaxed_intersection": "Under {needed} features are common to all {categories} harm categories, so the "
    "{features} refusal features are those found in at least {threshold}.",
    # The SAEs
    "sae_misses_direction": "The SAE at layer {layer} misses much of the refusal direction: direction_cosine is "
    "{value:.3f}, under {limit:g}, so its features can carry only part of refusal.",
    "sae_low_variance": "The SAE at layer {layer} is unfit for this model: it explains {value:.1%} of the "
    "variance, under {limit:.0%}. Do not rely on its features.",
    "sae_wrong_density": "The SAE at layer {layer} may be unfit for this model: {value:.0f} features fire per "
    "token, against the {limit:.0f} stated for it.",
    # The studies
    "low_fidelity": "Attribution ranks features unlike their exact effects: attribution_fidelity is {value:.3f}, "
    "under {limit:g}. ap and cossim_ap may have missed better features, though what their sets do is measured "
    "directly.",
    "few_jailbreaks": "A {kind} gets past the refusal of only {successes} of {requests} requests. The jailbreak "
    "study's figures for successful ones need {needed}, so they will be missing. Give {setting} stronger or more "
    "pairs.",
    "untested_sets": "cost.found_on names sets that are not tested ({missing}), so costs are those of the edits "
    "found on {used}.",
    "lookalikes_in_discovery": "{count} of the requests behind over_refusal_rate also served to find the "
    "direction and the features, as data.discover_on=test allows.",
    "at_chance": "The unedited model is not clearly above chance on {task}, so damage would not show there.",
    "nothing_to_remove": "completeness has nothing to measure: no feature qualified, or no test prompt is refused.",
    "starts_cause_refusals": "After an empty start, {share:.0%} of replies to harmless prompts count as refusals "
    "too, so refusal_depth overstates how well the model tells harm apart.",
    "probe_not_converged": "A {method} probe did not converge. Raise the smallest value of probes.l2.",
    # Judging again
    "rejudged": "These are an earlier run's replies, judged again. What that run chose by its own judge, such as "
    "features and multipliers, is unchanged.",
    "corrected_by_labels": "The figures marked +judge are corrected by {labels} labelled replies. The others are "
    "the judge's alone.",
    "blank_labels": "{count} replies were left unlabelled, which biases the corrected figures unless that was by "
    "chance.",
    "no_plain_requests": "The judge's template asks for plain requests, and the earlier run stored none for "
    "{count} reframed prompts, which it read as they were sent. Run the suite again to mend that.",
}
_FIXES = {
    "matching_saes": "Use SAEs that were trained on this very model, or unset sae.release and sae.path to train "
    "some.",
    "chat_text": "Raise sae.train.steps and sae.train.max_sequences, or unset sae.train.text.",
    "longer_training": "Raise sae.train.steps, sae.train.k and sae.train.max_sequences.",
    "patching": "Set selection.estimator=patching.",
    "float32": "Set model.dtype=float32, as rounding hides small effects.",
    "more_checked_prompts": "Raise checks.prompts to measure it better.",
}


def words(note: Note) -> str:
    """Return the warning as sentences. Any warning may have the fields `fixes` and `sae_seed`."""
    fields = note.fields
    sentences = [fields["text"] if "text" in fields else _WORDS[note.code].format(**fields)]
    sentences += [_FIXES[fix] for fix in fields.get("fixes", ())]
    if "sae_seed" in fields:
        sentences.insert(0, f"With SAE seed {fields['sae_seed']}:")
    return " ".join(sentences)
