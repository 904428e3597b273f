import re
import weakref
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

from refusal_bench.benchmark.devices import backend
from refusal_bench.benchmark.discovery import attribution
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import Ablate, Scale
from refusal_bench.benchmark.engine.sae_passes import collect_streams, summaries
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.saes import loading, statistics
from refusal_bench.benchmark.saes.dictionary import Dictionary, SaesOnDisk
from tests import tiny
from tests.benchmark import plain

X = 3 * torch.randn(2, 9, tiny.D_MODEL, generator=torch.Generator().manual_seed(0)) + 1


@pytest.mark.parametrize("normalisation", ["none", "constant_norm_rescale", "layer_norm"])
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        *((architecture, {}) for architecture in ("standard", "jumprelu", "gated", "topk")),
        ("topk", {"rescale_acts_by_decoder_norm": True}),
    ],
)
def test_activations_times_rows_are_what_the_features_add_to_the_reconstruction(
    architecture, config, normalisation
):
    sae = tiny.make_sae(architecture, normalize_activations=normalisation, **config)
    dictionary, chosen = Dictionary(sae), [31, 2, 17, 40]
    whole, a = sae(X), sae.encode(X)
    a[..., chosen] = 0
    expected = whole - sae.decode(a)
    assert expected.abs().max() > 0.1
    for selection in (
        dictionary.select(chosen),
        dictionary.select([5, *sorted(chosen)], "cpu").select(chosen),
    ):
        plain.assert_close(selection.encode(X) @ selection.W_dec, expected)
        plain.assert_close(selection.encode(X), dictionary.encode(X)[..., chosen])
    plain.assert_close(dictionary.reconstruct(X), whole)


@pytest.mark.parametrize("architecture", ["standard", "jumprelu", "gated", "topk"])
def test_a_wide_sae_gives_its_own_numbers_through_onednn(architecture, monkeypatch):
    sae, products, product = tiny.make_sae(architecture), [], backend.product
    monkeypatch.setattr("refusal_bench.benchmark.saes.dictionary._WIDE", 1)
    monkeypatch.setattr(backend, "product", lambda *given: products.append(1) or product(*given))
    plain.assert_close(Dictionary(sae).encode(X), sae.encode(X))
    plain.assert_close(Dictionary(sae).reconstruct(X), sae(X))
    assert bool(products) == torch.backends.mkldnn.is_available()


def test_a_bfloat16_stream_is_encoded_in_float32_without_gradients():
    dictionary = Dictionary(tiny.make_sae())
    for a in (dictionary.encode(X.bfloat16()), dictionary.select([1]).encode(X.bfloat16())):
        assert (a.dtype, a.requires_grad) == (torch.float32, False)


def test_sequences_encoded_together_keep_their_own_activations(monkeypatch):
    monkeypatch.setattr("refusal_bench.benchmark.saes.dictionary._VALUES_AT_ONCE", 20 * tiny.D_SAE)
    dictionary, xs = Dictionary(tiny.make_sae()), [X[0], X[1, :2], X[1, 2:], X[0, :1], X[1]]
    for found, x in zip(dictionary.encode_each(xs), xs, strict=True):
        plain.assert_close(found, dictionary.sae.encode(x))


STREAM = torch.randn(7, tiny.D_MODEL, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """`on_disk(...)` gives SAEs on every layer, the originals, and how many earlier ones were alive at each load."""
    loaded, alive = [], []

    def load(*given):
        alive.append(sum(ref() is not None for ref in loaded))
        sae = loading.load_sae(*given)
        loaded.append(weakref.ref(sae))
        return sae

    def make(architecture="standard", **config):
        saes = tiny.make_saes(range(tiny.LAYERS), architecture, **config)
        for layer, dictionary in saes.items():
            dictionary.sae.save_model(tmp_path / str(layer))
        return SaesOnDisk({layer: tmp_path / str(layer) for layer in saes}, "cpu"), saes, alive

    monkeypatch.setattr("refusal_bench.benchmark.saes.dictionary.load_sae", load)
    return make


@pytest.mark.parametrize("normalisation", ["none", "layer_norm"])
def test_chosen_features_outlive_their_saes_and_are_loaded_once(on_disk, normalisation):
    stored, saes, alive = on_disk("jumprelu", normalize_activations=normalisation)
    features = [Feature(layer, index) for layer in saes for index in (9, 4)]
    for _ in range(2):
        for layer, selection in stored.select(features).items():
            plain.assert_close(selection.select([9]).encode(STREAM), saes[layer].encode(STREAM)[:, [9]])
    assert len(alive) == tiny.LAYERS and max(alive) <= (normalisation != "none")


@pytest.mark.parametrize("hook", ["resid_pre", "resid_post"])
@pytest.mark.parametrize(
    ("architecture", "normalisation"), [("jumprelu", "none"), ("standard", "layer_norm"), ("gated", "none")]
)
def test_saved_features_encode_and_edit_as_in_the_whole_sae(tmp_path, architecture, normalisation, hook):
    sae = tiny.make_sae(architecture, normalize_activations=normalisation)
    sae.cfg.metadata.hook_name = f"blocks.2.hook_{hook}"
    sae.save_model(tmp_path / "whole")
    loading.save_features(tmp_path / "whole", np.array([40, 3, 17, 3, 29]), tmp_path / "few")
    assert {path.suffix for path in (tmp_path / "few").iterdir()} == {".json", ".safetensors"}
    whole, few = (SaesOnDisk({2: tmp_path / name}, "cpu") for name in ("whole", "few"))

    features = tuple(Feature(2, index) for index in (3, 29, 40))
    loading.check_features(features, {2: tmp_path / "few"})
    acts = few.select(features)[2].encode(X)
    assert acts.any() and torch.equal(acts, whole.select(features)[2].encode(X))
    plain.assert_close(acts, Dictionary(sae).encode(X)[..., [3, 29, 40]])
    assert torch.equal(few.decoders(2, [40, 3]), sae.W_dec[[40, 3]])

    subject = tiny.make_subject()
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    edited, expected, unedited = (
        readouts.first_logits(subject, saes.select(features), prompts, [Scale([features[1:]], factor)])
        for saes, factor in ((few, -2.0), (whole, -2.0), (whole, 1.0))
    )
    assert torch.equal(edited, expected) and not torch.equal(edited, unedited)


@pytest.mark.parametrize("kept", [[17, 40], []])
def test_saved_features_never_stand_in_for_others(tmp_path, kept):
    tiny.make_sae("jumprelu").save_model(tmp_path / "whole")
    loading.save_features(tmp_path / "whole", kept, folder := tmp_path / "few")
    saes = SaesOnDisk({2: folder}, "cpu")
    for use in (
        lambda: saes[2],
        lambda: saes.select([Feature(2, 1)]),
        lambda: saes.decoders(2, [1]),
        lambda: loading.check_features([Feature(2, 1)], {2: folder}),
    ):
        with pytest.raises(InputError, match=re.escape(str(folder))):
            use()


def test_features_that_compete_cannot_be_saved_alone(tmp_path):
    tiny.make_sae("topk", k=4).save_model(tmp_path / "whole")
    with pytest.raises(ValueError, match="topk"):
        loading.save_features(tmp_path / "whole", [1], tmp_path / "few")


def test_selection_stages_hold_one_earlier_sae_at_most(on_disk):
    stored, saes, alive = on_disk()
    subject = tiny.make_subject()
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    streams = readouts.token_streams(subject, prompts, sorted(saes))
    stages = [
        lambda s: statistics.by_row(statistics.firing(s, streams)),
        lambda s: statistics.reconstruction(statistics.fits(s, streams)),
        lambda s: statistics.cosines(s, STREAM[0].numpy()),
        lambda s: attribution.attribute(subject, s, prompts, Ablate(STREAM[0].numpy()), [7], "patching"),
    ]
    for stage in stages:
        plain.assert_close(stage(stored).to_numpy(float), stage(saes).to_numpy(float))
    assert len(alive) >= len(stages) * tiny.LAYERS and max(alive) <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch_size", [1, 16, 128])
def test_a_stage_reads_each_sae_once_however_many_batches_it_has(
    on_disk, tmp_path, monkeypatch, batch_size, dtype
):
    stored, saes, alive = on_disk()
    subject, reads, load = tiny.make_subject(batch_size=batch_size), Counter(), SaesOnDisk._load
    subject.model.to(dtype)
    monkeypatch.setattr("refusal_bench.benchmark.engine.sae_passes._BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(
        SaesOnDisk, "_load", lambda self, n, device: reads.update([n]) or load(self, n, device)
    )
    (scratch := tmp_path / "scratch").mkdir()
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    streams = readouts.token_streams(subject, prompts, sorted(saes))

    fired = summaries(subject, stored, prompts, statistics.firing, scratch)
    pd.testing.assert_frame_equal(
        statistics.by_row(list(map(statistics.joined, fired))),
        statistics.by_row(statistics.firing(saes, streams)),
        atol=1e-5,
    )
    fits = summaries(subject, stored, prompts, statistics.fits, scratch)
    pd.testing.assert_frame_equal(
        statistics.reconstruction([[fit for [fit] in own] for own in fits]),
        statistics.reconstruction(statistics.fits(saes, streams)),
    )
    attribution.attribute(subject, stored, prompts, Ablate(STREAM[0].numpy()), [7], "patching", scratch)
    # The lowest is also opened to see which hook the SAEs have.
    assert reads == {0: 6, 1: 3, 2: 3, 3: 3}
    assert max(alive) == 0 and not list(scratch.iterdir())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_streams_come_back_from_disk_and_leave_no_file(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("refusal_bench.benchmark.engine.sae_passes._TOKENS_AT_ONCE", 1)
    subject = tiny.make_subject()
    subject.model.to(dtype)
    sequences = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    with collect_streams(subject, sequences, [3, 1], tmp_path) as files:
        for layer in (1, 3, 1):
            expected = [readouts.token_streams(subject, [s], [layer])[0] for s in sorted(sequences, key=len)]
            assert torch.equal(files.read(layer), torch.cat(expected)[:, 0])
        assert not list(tmp_path.iterdir())
