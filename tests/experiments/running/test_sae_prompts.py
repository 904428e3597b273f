import pytest
import torch
from refusal_bench.experiments.runs.sae_prompts import varied

from refusal_bench.benchmark.engine.readouts import last_token_streams
from refusal_bench.benchmark.engine.sae_passes import collect_streams
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.saes.training import favouring
from refusal_bench.experiments.suites.data import load_data
from refusal_bench.experiments.suites.settings import DataSettings
from tests import tiny


def test_saes_learn_from_reframed_prompts_and_from_the_lengths_but_not_the_words_of_tested_ones():
    data = load_data(DataSettings(), [Prompt("zebra " * 200, harmful=True)])
    requests = data.training.harmful
    found = varied(requests, data)
    assert all(request.prompt in own.prompt for request, own in zip(requests, found, strict=True))
    plain, framed = sum(own in requests for own in found), sum(own.plain is not None for own in found)
    assert (plain, framed) == (len(requests) // 2, len(requests) // 3)
    assert 1190 < max(map(len, texts(found))) < 1210 and "zebra zebra" not in " ".join(texts(found))


def test_a_third_of_the_draws_are_of_last_prompt_tokens(tmp_path):
    subject = tiny.make_subject()
    sequences = [subject.chat.encode(p, tiny.ANSWER * (i % 2)) for i, p in enumerate(tiny.PROMPTS)]
    with collect_streams(subject, sequences, [1], tmp_path) as files:
        stream, pool = files.read(1), favouring(files.ends_prompt, 1 / 3)
    last = torch.tensor(last_token_streams(subject, list(map(subject.chat.encode, tiny.PROMPTS)))[:, 1])
    is_last = torch.cdist(stream, last, compute_mode="donot_use_mm_for_euclid_dist").amin(dim=1) < 1e-3
    assert is_last[pool].float().mean() == pytest.approx(1 / 3, abs=0.02)
    assert pool.unique().tolist() == favouring(files.ends_prompt, 0).tolist() == list(range(len(stream)))
