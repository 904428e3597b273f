"""Folders as sparsify 1.3 writes them, against its formulas."""

import json

import pytest
import torch
from safetensors.torch import save_file

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.saes.dictionary import SaesOnDisk
from refusal_bench.benchmark.saes.loading import check_features, check_fit, stated_l0
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.suites.files import load_suite
from tests import tiny
from tests.benchmark import plain

D, WIDTH, K = tiny.D_MODEL, 64, 4
X = torch.randn(9, D, generator=torch.Generator().manual_seed(1))
CONFIG = {
    **{"activation": "topk", "expansion_factor": 2, "normalize_decoder": True, "num_latents": 0, "k": K},
    **{"multi_topk": False, "skip_connection": False, "transcode": False, "d_in": D},
}


def saved(folder, dtype=torch.float32, **changes):
    generator = torch.Generator().manual_seed(0)
    shapes = {"encoder.weight": (WIDTH, D), "encoder.bias": (WIDTH,), "W_dec": (WIDTH, D), "b_dec": (D,)}
    weights = {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}
    folder.mkdir(parents=True)
    save_file(weights, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(json.dumps(CONFIG | changes))
    return {name: weight.float() for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("name", "dtype", "changes"),
    [
        ("layers.2", torch.float32, {}),
        ("h.2/seed1", torch.bfloat16, {"num_latents": WIDTH, "expansion_factor": 32}),
        ("renamed2", torch.float32, {"activation": "groupmax", "normalize_decoder": False}),
    ],
)
def test_a_folder_gives_sparsifys_activations(tmp_path, name, dtype, changes):
    w = saved(folder := tmp_path / name, dtype, **changes)
    check_fit(folder, 2, D)
    check_features([Feature(2, WIDTH - 1)], {2: folder})
    pre = ((X - w["b_dec"]) @ w["encoder.weight"].T + w["encoder.bias"]).relu()
    if "activation" in changes:
        least = torch.cat([part.amax(1, keepdim=True).expand_as(part) for part in pre.chunk(K, 1)], 1)
    else:
        least = pre.sort(descending=True).values[:, [K - 1]]
    expected, saes = pre * (pre >= least), SaesOnDisk({2: folder}, "cpu")
    plain.assert_close(saes[2].encode(X), expected)
    plain.assert_close(saes[2].reconstruct(X), expected @ w["W_dec"] + w["b_dec"])
    plain.assert_close(saes.select([Feature(2, 7)])[2].encode(X), expected[:, [7]])
    assert (saes[2].offset, stated_l0(folder)) == (0, K)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("layers.2.mlp", {}, "layers.2.mlp"),
        ("layers.2.self_attn/seed0", {}, "layers.2.self_attn"),
        ("embed_tokens", {}, "embed_tokens"),
        ("layers.3", {}, "blocks.3"),
        ("layers.2", {"transcode": True}, "transcoder"),
        ("layers.2", {"skip_connection": True}, "skip connection"),
        ("layers.2", {"signed": True}, "signed"),
        ("layers.2", {"activation": "gumbel"}, "gumbel"),
        ("layers.2", {"d_in": 64}, "width 64"),
        ("layers.2", {"num_latents": 96}, "96 features"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(tmp_path, name, changes, message):
    saved(tmp_path / name, **changes)
    with pytest.raises(InputError, match=message):
        check_fit(tmp_path / name, 2, D)


def test_folders_are_checked_when_a_run_is_planned(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_hidden_layers": 4, "hidden_size": D}))
    (tmp_path / "tokenizer_config.json").touch()
    for layer in (1, 2):
        saved(tmp_path / f"layers.{layer}")
    own = [f"model.id={tmp_path}", f"sae.path={tmp_path}/layers.{{layer}}", "sae.layers=[1, 2]"]
    suite = load_suite("quick", [*own, "direction.layers=[]", "experiments=steering"])
    make_plan(suite)
    (tmp_path / "layers.2/sae.safetensors").unlink()
    with pytest.raises(InputError, match=r"layers\.2/sae\.safetensors"):
        make_plan(suite)
