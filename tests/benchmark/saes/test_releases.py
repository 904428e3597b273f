"""The release that a model gets, from sae-lens's own list."""

import pytest

from refusal_bench.benchmark.saes.releases import _entries, find_release, release_for, stated_width

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"


@pytest.mark.parametrize(
    ("model", "layers", "release", "sae_id"),
    [
        ("google/gemma-2-2b-it", [], "gemma-scope-2b-pt-res-canonical", "layer_{layer}/width_65k/canonical"),
        (
            "google/gemma-2-2b-it",
            [12],
            "gemma-scope-2b-pt-res-canonical",
            "layer_{layer}/width_65k/canonical",
        ),
        ("google/gemma-2-9b-it", [], "gemma-scope-9b-it-res-canonical", "layer_{layer}/width_16k/canonical"),
        (
            "google/gemma-2-9b-it",
            [21],
            "gemma-scope-9b-pt-res-canonical",
            "layer_{layer}/width_16k/canonical",
        ),
        (
            "google/gemma-2-27b-it",
            [],
            "gemma-scope-27b-pt-res-canonical",
            "layer_{layer}/width_131k/canonical",
        ),
        ("google/gemma-3-1b-it", [], "gemma-scope-2-1b-it-res-all", "layer_{layer}_width_16k_l0_big"),
        ("google/gemma-3-27b-it", [], "gemma-scope-2-27b-it-res-all", "layer_{layer}_width_16k_l0_big"),
        ("google/gemma-3-1b-it", [13, 17], "gemma-scope-2-1b-it-res", "layer_{layer}_width_65k_l0_medium"),
        (LLAMA, [], "llama-3.1-8b-instruct-andyrdt", "resid_post_layer_{layer}_trainer_1"),
        (LLAMA, [11, 12], "llama_scope_lxr_8x", "l{layer}r_8x"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", [12], "llama_scope_lxr_8x", "l{layer}r_8x"),
        ("Qwen/Qwen3-1.7B", [], "qwen-scope-3-1.7b-base-w32k-l50", "layer{layer}"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", [], "qwen-scope-3-30b-a3b-base-w32k-l50", "layer{layer}"),
    ],
)
def test_a_model_gets_its_own_release_else_that_of_its_base(model, layers, release, sae_id):
    assert release_for(model, 4096, layers) == (release, sae_id)
    find_release(release, [sae_id.format(layer=layer) for layer in layers])


@pytest.mark.parametrize(
    ("model", "layers"),
    [("Qwen/Qwen3-4B", []), ("meta-llama/Llama-3.2-1B-Instruct", []), ("Qwen/Qwen2.5-7B-Instruct", [12])],
)
def test_transcoders_other_sizes_and_other_layers_do_not_serve(model, layers):
    assert release_for(model, 4096, layers) is None


def test_each_release_that_a_hub_model_can_get_has_a_known_width():
    models = {str(entry["model"]) for entry in _entries().values()}
    chosen = [release_for(model, 4096) for model in models if "/" in model or "gemma" in model]
    assert [choice for choice in chosen if choice and not stated_width(*choice, 4096)] == []
    assert stated_width("qwen-scope-3.5-27b-w80k-l50", "layer3", 5120) == 80 * 1024
