import json

import pytest
from huggingface_hub import hf_hub_download

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.checkpoint import Shape, model_files, model_folder, model_shape

CONFIG = {"num_hidden_layers": 3, "hidden_size": 16}
MODEL = {
    "config.json": json.dumps(CONFIG),
    "generation_config.json": "{}",
    "tokenizer_config.json": '{"chat_template": "a template"}',
    "model.safetensors": "old",
}


@pytest.fixture
def publish(model_hub, tmp_path_factory, monkeypatch):
    """`publish({name: text or None})` commits a changed MODEL as owner/model."""
    monkeypatch.setattr("refusal_bench.benchmark.models.hub._SECONDS_WITH_COPY", 0.5)

    def commit(changes=None):
        folder = tmp_path_factory.mktemp("commit")
        for name, text in (MODEL | (changes or {})).items():
            if text is not None:
                (folder / name).write_text(text)
        return model_hub.publish("owner/model", folder)

    return commit


def weights(revision):
    return (model_folder("owner/model", revision) / "model.safetensors").read_text()


def downloaded(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


@pytest.mark.parametrize("config", [CONFIG, {"hidden_size": 99, "text_config": CONFIG}])
def test_the_shape_of_a_folder_needs_no_download(tmp_path, model_hub, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert model_shape(str(tmp_path), None) == Shape(3, 16)
    assert model_hub.requests == []


def test_the_shape_of_a_hub_model_downloads_only_its_config_and_template(publish, model_hub):
    publish()
    assert model_shape("owner/model", None) == Shape(3, 16)
    assert downloaded(model_hub) == {"config.json", "tokenizer_config.json"}
    assert weights(None) == "old"


def test_a_mirror_without_listings_by_commit_gives_the_same_files(publish, model_hub):
    commit, model_hub.unlisted = publish({"pytorch_model.bin": "unwanted"}), True
    folder = model_folder("owner/model", None)
    assert (folder.name, {path.name: path.read_text() for path in folder.iterdir()}) == (commit, MODEL)


@pytest.mark.parametrize("text", [None, "", "[]", '{"n_layer": 3}'])
def test_an_unusable_config_is_refused(tmp_path, text):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match="num_hidden_layers"):
        model_shape(str(tmp_path), None)


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(InputError, match=r"model\.revision"):
        model_folder(str(tmp_path), "main")


def test_the_files_that_count_leave_out_pickles_and_notes(tmp_path):
    wanted = ["chat_template.jinja", "config.json", "merges.txt", "model.safetensors", "tokenizer.model"]
    for name in (*wanted, "README.md", "pytorch_model.bin"):
        (tmp_path / name).touch()
    assert [path.name for path in model_files(tmp_path)] == wanted


@pytest.mark.parametrize("unlisted", [False, True])
@pytest.mark.parametrize("branch", [None, "main"])
def test_a_branch_is_followed_and_a_commit_is_not(publish, model_hub, branch, unlisted):
    first, model_hub.unlisted = publish(), unlisted
    assert weights(branch) == "old"
    second = publish({"model.safetensors": "new"})
    assert (weights(branch), model_folder("owner/model", branch).name) == ("new", second)
    model_hub.requests.clear()
    if not unlisted:
        assert (weights(first), model_hub.requests) == ("old", [])


@pytest.mark.parametrize("cause", ["silent", "offline"])
def test_the_newest_whole_copy_is_used_without_the_hub_and_named(
    publish, model_hub, caplog, monkeypatch, cause
):
    for text in ("older", "old"):
        commit = publish({"model.safetensors": text})
        weights(None)
    publish({"model.safetensors": "new", "config.json": json.dumps(CONFIG | {"hidden_size": 8})})
    assert model_shape("owner/model", None) == Shape(3, 8)
    model_hub.lost.add("model.safetensors")
    with pytest.raises(InputError, match="owner/model"):
        weights(None)

    model_hub.silent = True
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", cause == "offline")
    assert (weights(None), model_shape("owner/model", None)) == ("old", Shape(3, 16))
    assert caplog.text.count(commit[:8]) == 1


def test_a_model_that_the_hub_now_refuses_is_not_taken_from_the_cache(publish, model_hub):
    commit = publish()
    weights(None)
    model_hub.repos.clear()
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        weights(None)
    assert weights(commit) == "old"


def test_a_silent_hub_does_not_hang_a_first_download(model_hub, monkeypatch):
    monkeypatch.setattr("refusal_bench.benchmark.models.hub._SECONDS_WITHOUT", 0.1)
    model_hub.silent = True
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        weights(None)


def test_a_broken_download_is_finished_and_never_used_as_it_is(publish, model_hub):
    publish()
    model_hub.lost.add("generation_config.json")
    for _ in range(2):
        with pytest.raises(InputError, match="owner/model"):
            weights(None)
    model_hub.lost.clear()
    assert {path.name for path in model_files(model_folder("owner/model", None))} == set(MODEL)


def test_files_that_another_program_cached_are_completed(publish):
    publish()
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("owner/model", name)
    assert {path.name for path in model_files(model_folder("owner/model", None))} == set(MODEL)


@pytest.mark.parametrize(
    ("model", "revision", "changes", "message"),
    [
        ("owner/model", "v2", {}, "revision v2"),
        ("owner/other", None, {}, "owner/other.*hf auth login"),
        ("out/run 1/final", None, {}, "out/run 1/final"),
        ("owner/model", None, {"tokenizer_config.json": "{}"}, "chat_template.jinja"),
        (
            "owner/model",
            None,
            {"model.safetensors": None, "pytorch_model.bin": "x"},
            r"\.bin.*save_pretrained",
        ),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights_download(
    publish, model_hub, model, revision, changes, message
):
    publish(changes)
    with pytest.raises(InputError, match=message):
        model_folder(model, revision)
    assert all(name.endswith(".json") for name in downloaded(model_hub))


def test_a_gated_model_names_its_page(publish, model_hub):
    publish()
    model_hub.gated.add("owner/model")
    with pytest.raises(InputError, match=r"https://huggingface\.co/owner/model"):
        model_shape("owner/model", None)
