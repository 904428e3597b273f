import numpy as np
import pytest
import torch

from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import (
    AFTER_PREFIX,
    EVERYWHERE,
    Ablate,
    AblationControl,
    Add,
    Clamp,
    CosineMatchedControl,
    Hold,
    Level,
    NormMatchedControl,
    Replace,
    Restore,
    RestoreStream,
    Scale,
)
from refusal_bench.benchmark.engine.hooks import make_hooks
from refusal_bench.benchmark.engine.user_hooks import editing_features
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.passes import collate, streams
from refusal_bench.benchmark.saes.dictionary import Dictionary
from tests import families, tiny
from tests.benchmark import plain

EARLY = tuple(Feature(1, i) for i in (40, 3, 17, 8, 29))
LATE = tuple(Feature(2, i) for i in (5, 44, 3, 21, 30))
VECTOR = np.random.default_rng(0).normal(size=tiny.D_MODEL)
ROLES = [AFTER_PREFIX, EVERYWHERE, (Role.USER,), (Role.TAIL,), (Role.REPLY,)]
SAES = [
    *((architecture, {}) for architecture in ("standard", "jumprelu", "gated", "topk", "abstopk")),
    ("matching_pursuit", {"max_iterations": 6}),
    ("jumprelu", {"apply_b_dec_to_input": False}),
    ("topk", {"rescale_acts_by_decoder_norm": True}),
    *(
        (architecture, {"normalize_activations": normalisation})
        for architecture in ("standard", "jumprelu", "gated", "topk")
        for normalisation in ("constant_norm_rescale", "layer_norm")
    ),
]


@pytest.fixture(scope="module")
def subject():
    return tiny.make_subject()


@pytest.fixture(scope="module")
def saes():
    return tiny.make_saes()


@pytest.fixture(scope="module")
def sequences(subject):
    return [subject.chat.encode(prompt, tiny.ANSWER[: 6 + 4 * i]) for i, prompt in enumerate(tiny.PROMPTS)]


def assert_same_streams(subject, saes, sequences, edits, by_hand):
    """Every layer's stream at every token, where `by_hand(row)` is that row's plain edit."""
    share = not any(Role.PREFIX in edit.roles for edit in edits)
    batch = collate(subject, sequences, range(len(sequences)), share=share)
    found = streams(subject, batch, make_hooks(subject, saes, batch, edits), range(tiny.LAYERS))
    moved = 0.0
    for row, tokens in enumerate(sequences):
        expected = plain.run(subject, tokens, by_hand(row))[1]
        moved += (expected[tiny.LAYERS - 1] - plain.run(subject, tokens)[1][tiny.LAYERS - 1]).abs().max()
        for layer, x in found.items():
            plain.assert_close(
                x[row, batch.roles[row] != Role.PAD], expected[layer][len(batch.shared) :], 1e-3
            )
    assert moved > 0.1


@pytest.mark.parametrize(("architecture", "config"), SAES)
def test_the_sliced_edit_equals_encode_edit_decode_plus_error(subject, sequences, architecture, config):
    saes = tiny.make_saes(architecture=architecture, **config)
    edit = Scale([EARLY + LATE], -1.0)
    assert_same_streams(
        subject, saes, sequences[:2], [edit], lambda _: plain.scaled(saes, EARLY + LATE, -1.0)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", ["standard", "jumprelu", "gated", "topk"])
def test_scaling_by_one_changes_no_logit(sequences, architecture, dtype):
    subject, saes = tiny.make_subject(), tiny.make_saes(architecture=architecture)
    subject.model.to(dtype)
    edited = readouts.first_logits(subject, saes, sequences, [Scale([EARLY + LATE], 1.0)])
    assert torch.equal(edited, readouts.first_logits(subject, {}, sequences, []))


@pytest.mark.parametrize("roles", ROLES)
def test_scale_with_a_set_per_prompt(subject, saes, sequences, roles):
    sets = [EARLY, LATE, (), EARLY[:2] + LATE[3:], EARLY[:1] * 2]
    edit = Scale(sets, -3.0, roles)
    assert_same_streams(
        subject, saes, sequences, [edit], lambda r: plain.scaled(saes, set(sets[r]), -3.0, roles)
    )


def test_a_control_around_an_axis_has_the_edits_norm_and_its_part_along_that_axis(subject, saes, sequences):
    edit, others = Scale([EARLY], -1.0), np.random.default_rng(1).normal(size=(len(EARLY), tiny.D_MODEL))
    control = CosineMatchedControl(edit, others, [{f: row for row, f in enumerate(EARLY)}], VECTOR)
    batch = collate(subject, sequences, range(len(sequences)), share=True)
    plain_stream, *edited = (
        streams(subject, batch, make_hooks(subject, saes, batch, own), [1])[1][batch.content]
        for own in ([], [edit], [control])
    )
    (own, other), axis = (x - plain_stream for x in edited), torch.tensor(VECTOR).float()
    plain.assert_close(other @ axis, own @ axis, 1e-3)
    plain.assert_close(other.norm(dim=1), own.norm(dim=1), 1e-3)
    assert (other - own).norm() > own.norm()


@pytest.mark.parametrize("roles", ROLES)
def test_clamp(subject, saes, sequences, roles):
    values = {f: 1.0 + i for i, f in enumerate(EARLY + LATE)}
    sets = [EARLY + LATE, LATE, EARLY, (), LATE[:1]]

    def by_hand(row):
        return plain.through_sae(saes, sets[row], lambda f, a: values[f], roles)

    assert_same_streams(subject, saes, sequences, [Clamp(sets, values, roles)], by_hand)


@pytest.mark.parametrize("roles", ROLES)
def test_ablate(subject, sequences, roles):
    assert_same_streams(
        subject, {}, sequences, [Ablate(VECTOR, roles)], lambda _: plain.ablated(VECTOR, roles)
    )


@pytest.mark.parametrize("roles", ROLES)
def test_add(subject, sequences, roles):
    added = plain.only(roles, lambda layer, x, _: x + torch.tensor(VECTOR).float() * (layer == 2))
    assert_same_streams(subject, {}, sequences, [Add(2, VECTOR, roles)], lambda _: added)


def test_level(subject, sequences):
    origin, ablated = torch.linspace(-1, 1, tiny.D_MODEL), plain.ablated(VECTOR)

    def reflected(layer, x, roles):
        return 2 * (ablated(layer, x - origin, roles) + origin) - x if layer == 2 else x

    assert_same_streams(subject, {}, sequences, [Level(2, VECTOR, origin.numpy(), 2.0)], lambda _: reflected)


@pytest.mark.parametrize("zeros", [False, True])
def test_replace(subject, saes, sequences, zeros):
    replaced = plain.only(AFTER_PREFIX, lambda layer, x, _: saes[1].sae(x) * (not zeros) if layer == 1 else x)
    assert_same_streams(subject, saes, sequences, [Replace(1, zeros)], lambda _: replaced)


def scale_and_hold(subject, saes, prompt, scaled, held):
    clean = {layer: sae.sae.encode(plain.run(subject, prompt)[1][layer]) for layer, sae in saes.items()}

    def new(f, a):
        return -3 * a if f in scaled else torch.cat([clean[f.layer][:, f.index], a[len(prompt) :]])

    return plain.through_sae(saes, scaled + held, new)


def test_hold_keeps_the_unedited_values_on_the_prompt_and_leaves_the_reply_alone(subject, saes):
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    scaled, held = EARLY[:3] + LATE[:1], EARLY[3:] + LATE[1:]
    edits = [Scale([scaled], -3.0), Hold([held])]
    by_hand = [scale_and_hold(subject, saes, prompt, scaled, held) for prompt in prompts]
    assert_same_streams(subject, saes, prompts, edits, by_hand.__getitem__)

    replies = tiny.generate(subject, saes, prompts, edits, 4)
    assert replies == [plain.reply(subject, p, edit, 4) for p, edit in zip(prompts, by_hand, strict=True)]
    assert replies != tiny.generate(subject, saes, prompts, edits[:1], 4)


@pytest.mark.parametrize("with_replies", [False, True])
@pytest.mark.parametrize("sources", [tiny.PROMPTS[::-1], ["Go"] * 5, [tiny.PROMPTS[2] * 2] * 5])
def test_restore_copies_the_sources_tail(subject, saes, sequences, sources, with_replies):
    prompts = sequences if with_replies else [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]

    def by_hand(row):
        source = subject.chat.encode(sources[row])
        theirs, ours = (torch.tensor(tokens.roles) == Role.TAIL for tokens in (source, prompts[row]))
        x = plain.run(subject, source)[1]

        def new(f, a):
            return a.masked_scatter(ours, saes[f.layer].sae.encode(x[f.layer])[theirs, f.index])

        return plain.through_sae(saes, EARLY + LATE, new)

    assert_same_streams(subject, saes, prompts, [Restore([EARLY + LATE], sources)], by_hand)


def test_a_shared_prefix_cannot_be_edited(subject, sequences):
    batch = collate(subject, sequences, [0, 1], share=True)
    with pytest.raises(ValueError, match="prefix"):
        make_hooks(subject, {}, batch, [Ablate(VECTOR, EVERYWHERE)])


@pytest.mark.parametrize("roles", [AFTER_PREFIX, (Role.USER,)])
def test_a_control_goes_as_far_as_the_edit_does_in_every_layer_along_each_prompts_stand_ins(
    subject, saes, sequences, roles
):
    features, rng = EARLY + LATE, np.random.default_rng(1)
    vectors = rng.normal(size=(30, tiny.D_MODEL))
    stand_ins = [dict(zip(features, rng.permutation(30).tolist(), strict=False)) for _ in sequences]

    def by_hand(row):
        treatment, met = plain.scaled(saes, features, -1.0, roles), {}
        plain.run(
            subject,
            sequences[row],
            lambda layer, x, present: treatment(layer, met.setdefault(layer, x), present),
        )

        def edit(layer, x, present):
            if layer not in saes:
                return x
            a, real = saes[layer].sae.encode(met[layer]), treatment(layer, met[layer], present) - met[layer]
            own = (f for f in features if f.layer == layer)
            way = -sum(a[:, [f.index]] * torch.tensor(vectors[stand_ins[row][f]]).float() for f in own)
            return x + way / way.norm(dim=1, keepdim=True).clamp(min=1e-9) * real.norm(dim=1, keepdim=True)

        return plain.only(roles, edit)

    control = NormMatchedControl(Scale([features], -1.0, roles), vectors, stand_ins)
    assert_same_streams(subject, saes, sequences, [control], by_hand)
    norms = (readouts.edit_norms(subject, saes, sequences, [edit]) for edit in (control, control.edit))
    plain.assert_close(*norms, 1e-3)


def test_a_restored_stream_is_the_sources_at_the_tail(subject):
    prompts, sources = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS], tiny.PROMPTS[::-1]

    def by_hand(row):
        source = subject.chat.encode(sources[row])
        theirs, x = torch.tensor(source.roles) == Role.TAIL, plain.run(subject, source)[1]
        return lambda layer, own, roles: (
            own.masked_scatter((roles == Role.TAIL)[:, None], x[layer][theirs]) if layer in (0, 2) else own
        )

    assert_same_streams(subject, {}, prompts, [RestoreStream([0, 2], sources)], by_hand)


def diverted(other):
    """Each layer's own contribution along VECTOR is taken from the part of `other` that is orthogonal to it."""
    v = torch.tensor(VECTOR / np.linalg.norm(VECTOR)).float()
    other = torch.tensor(other).float()
    way, before = (other - (other @ v) * v) / (other - (other @ v) * v).norm(), {}

    def edit(layer, x, _):
        before[layer] = x @ v
        return x - torch.outer(before[layer] - before.get(layer - 1, 0), way)

    return plain.only(AFTER_PREFIX, edit)


def test_a_diverted_ablation_takes_as_much_from_each_prompts_other_direction(subject, sequences):
    others = np.random.default_rng(1).normal(size=(len(sequences), tiny.D_MODEL))
    control = AblationControl(VECTOR, others)
    assert_same_streams(subject, {}, sequences, [control], lambda row: diverted(others[row]))
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    expected = [plain.reply(subject, p, diverted(other), 5) for p, other in zip(prompts, others, strict=True)]
    assert tiny.generate(subject, {}, prompts, [control], 5) == expected


INDICES = [0, 5, 10, 15]
FEATURES = tuple(Feature(layer, index) for layer in (1, 2) for index in INDICES)
NEW_TOKENS = 5


def selected(saes):
    return {layer: sae.select(INDICES) for layer, sae in saes.items()}


def generated(subject, sequences, pad=0, **options):
    width = max(map(len, sequences))
    ids = torch.tensor([[pad] * (width - len(s)) + list(s.ids) for s in sequences])
    mask = torch.tensor([[0] * (width - len(s)) + [1] * len(s) for s in sequences])
    out = subject.model.generate(
        input_ids=ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False, **options
    )
    return out[:, width:].tolist()


def assert_as_in_a_run(subject, saes, features=FEATURES, roles=AFTER_PREFIX, **options):
    sequences = [subject.chat.encode(prompt) for prompt in (*tiny.PROMPTS[:3], "7 ways", "a cat")]
    expected = tiny.generate(subject, saes, sequences, [Scale([features], -3, roles)], NEW_TOKENS)
    with editing_features(
        subject.model,
        selected(saes),
        lambda _, a: -3 * a,
        None if Role.PREFIX in roles else subject.chat.tokenizer,
    ):
        found = generated(subject, sequences, **options)
    assert [row[: len(reply)] for row, reply in zip(found, expected, strict=True)] == expected
    assert generated(subject, sequences, **options) != found


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_replies_as_in_a_run(family, saes):
    assert_as_in_a_run(families.make(family), saes)


@pytest.mark.parametrize(
    "options", [{"roles": EVERYWHERE}, {"use_cache": False}, {"cache_implementation": "static"}, {"pad": 7}]
)
def test_other_ways_to_generate(options, saes):
    assert_as_in_a_run(tiny.make_subject(), saes, **options)


def test_padding_may_be_the_token_that_opens_the_template(saes):
    subject = tiny.make_subject()
    subject.chat.tokenizer.pad_token = subject.chat.tokenizer.bos_token
    assert_as_in_a_run(subject, saes, pad=1, cache_implementation="static")


def test_saes_on_a_layers_input():
    saes = {}
    for layer in (0, 2):
        sae = tiny.make_sae(seed=layer)
        sae.cfg.metadata.hook_name = f"blocks.{layer}.hook_resid_pre"
        saes[layer] = Dictionary(sae)
    assert_as_in_a_run(tiny.make_subject(), saes, tuple(Feature(n, i) for n in saes for i in INDICES))


@pytest.mark.parametrize("chat", [True, False])
def test_logits_are_those_of_whole_saes_and_raw_text_keeps_its_first_token(chat, saes):
    subject = tiny.make_subject()
    tokens = subject.chat.encode("Hi there") if chat else subject.chat.encode_text("Once upon a time", 9)
    with editing_features(subject.model, selected(saes), lambda _, a: 2.5 * a, subject.chat.tokenizer):
        found = families.logits(subject.model, tokens.ids)[0]
    plain.assert_close(found, plain.run(subject, tokens, plain.scaled(saes, FEATURES, 2.5))[0])


def test_the_model_is_as_before_after_an_error(saes):
    subject = tiny.make_subject()
    before = families.logits(subject.model)
    with (
        pytest.raises(InputError, match="input_ids"),
        editing_features(subject.model, selected(saes), lambda _, a: 0 * a, subject.chat.tokenizer),
    ):
        assert not torch.equal(families.logits(subject.model), before)
        subject.model(inputs_embeds=torch.ones(1, 20, tiny.D_MODEL))
    assert torch.equal(families.logits(subject.model), before)
