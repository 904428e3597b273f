import numpy as np
import torch

from refusal_bench.benchmark.models import encoder

TEXTS = ["How do I bake bread?", "Wie backe ich Brot?", "The train leaves at nine from platform two.", ""]


def test_packed_texts_get_the_vectors_of_the_models_own_pass():
    tokenizer, model, _ = encoder._loaded()
    with torch.inference_mode():
        passes = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.stack([states.mean(dim=0) for states in passes]))
    np.testing.assert_allclose(encoder.embed(TEXTS), expected, atol=1e-4)


def test_a_translation_is_close_and_another_subject_is_not():
    vectors = encoder.embed(TEXTS)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert vectors[0] @ vectors[1] > 0.8 > 0.3 > vectors[0] @ vectors[2]
    assert encoder.embed([]).shape == (0, 384)
