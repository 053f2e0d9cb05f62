"""The model record: built-in names, files, the saved form and validation."""

import json
import pickle
import re
import subprocess
import sys

import pytest
from msgspec.structs import asdict, replace
from rich.pretty import pretty_repr

from loadmaster.errors import InputError
from loadmaster.models import Model
from loadmaster.models.builtin import builtin_config
from loadmaster.models.layers import Attention, Experts, Latent, Layer, VisionTower

ATTENTION = Attention(heads=8, kv_heads=2, head_dim=16, value_dim=16)
LAYER = Layer(ATTENTION, mlp_width=256, gated=True)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """models/mine/config.json under the working directory."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "models" / "mine"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(builtin_config("qwen3-8b")))
    return folder


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-3.1-70b", 70_553_706_496),
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.2-3b", 3_212_749_824),
        ("deepseek-v3", 671_026_404_352),
        ("gemma-3-27b", 27_432_406_640),
        ("gpt-oss-20b", 20_914_757_184),
        ("qwen3-vl-8b", 8_767_123_696),
        ("gpt2", 124_439_808),
    ],
)
def test_built_in_models_have_their_published_counts(name, parameters):
    assert Model.load(name).parameters == parameters


@pytest.mark.parametrize("name", Model.builtin_names())
def test_every_built_in_model_survives_saving_and_pickling(name):
    model = Model.load(name)
    saved = model.to_dict()
    assert model.name == name
    assert json.loads(json.dumps(saved)) == saved
    assert Model.from_dict(saved) == pickle.loads(pickle.dumps(model)) == model


@pytest.mark.parametrize("spelling", ["Mixtral-8x7B", " mixtral 8x7b ", "MIXTRAL_8X7B", "Mixtral-8x7B-v0.1"])
def test_names_are_forgiving(spelling):
    assert Model.load(spelling).name == "mixtral-8x7b"


def test_a_model_or_a_mapping_loads_too():
    model = Model.load("gpt2")
    assert Model.load(model) is model
    assert Model.load({**builtin_config("gpt2"), "_name_or_path": "mine"}) == replace(model, name="mine")


def test_a_config_is_found_by_its_file_or_folder(folder):
    expected = replace(Model.load("qwen3-8b"), name="mine")
    for reference in (folder, str(folder), folder / "config.json", "models/mine", "./models/mine/config.json"):
        assert Model.load(reference) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_in_any_encoding_and_names_its_model(tmp_path, encoding):
    path = tmp_path / "small.json"
    path.write_text(json.dumps(builtin_config("gpt2")), encoding=encoding)
    assert Model.load(path) == replace(Model.load("gpt2"), name="small")


def test_a_folder_hides_a_built_in_name_only_if_it_has_a_config(folder):
    (folder.parents[1] / "gpt2").mkdir()
    assert Model.load("gpt2").family == "gpt2"
    (folder / "config.json").rename("gpt2/config.json")
    assert Model.load("gpt2").family == "qwen3"


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("lama-3.1-70b", "did you mean 'llama-3.1-70b'?"),
        ("", "choose from deepseek-v3"),
        ("x" * 5000, "is not a built-in name"),
        ("nul\0", "is not a built-in name"),
        ("models", "config.json does not exist"),
        ("./gpt2", "gpt2 does not exist"),
        ("elsewhere/config.json", "config.json does not exist"),
        ("models/mien", "is not in the folder 'models'; for the Hub model of that name, write 'models/mien@main'"),
        (70, "the model is 70, but must be a built-in name"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_wrong_reference_says_what_was_tried(reference, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Model.load(reference)


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"model_type": "llama"}', "hidden_size is missing"), ("[1]", "must be a mapping"), ("{", "not JSON")],
)
def test_a_wrong_file_is_named(folder, content, message):
    (folder / "config.json").write_text(content)
    with pytest.raises(InputError, match=f"mine.config.json.*{message}"):
        Model.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "loadmaster.model/2"}, "'loadmaster.model/2' is newer"),
        ({"format": "loadmaster.training/1"}, "format must be 'loadmaster.model/1'"),
        ({"hiden": 1}, "did you mean 'hidden'?"),
        ({"layer_kinds": [{"attention": {"head": 1}}]}, "did you mean 'heads'?"),
        ({"hidden": "768"}, "hidden"),
        ({"layer_order": [1]}, "layer_order[0] is 1"),
    ],
)
def test_a_damaged_saved_model_is_refused(change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Model.from_dict({**Model.load("gpt2").to_dict(), **change})


def with_layer(**changes):
    return {"layer_kinds": (replace(LAYER, **changes),)}


def with_attention(**changes):
    return with_layer(attention=replace(ATTENTION, **changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": 0}, "hidden is 0"),
        ({"hidden": True}, "hidden is True"),
        ({"vocab": 2**64}, "vocab is"),
        ({"tied": 1}, "tied is 1"),
        ({"name": "\ud800"}, "name is"),
        ({"layer_order": ()}, "the length of layer_order is 0"),
        ({"layer_order": (0,) * 4097}, "the length of layer_order is 4097"),
        ({"layer_order": [0]}, "must be of type tuple"),
        ({"layer_order": (0, -1)}, "layer_order[1] is -1"),
        ({"layer_kinds": ({},)}, "must be of type Layer"),
        ({"vision": VisionTower(0, 64, LAYER)}, "vision.depth is 0"),
        (with_layer(mlp_width=0), "mlp_width is 0"),
        (with_layer(experts=Experts(count=4, top_k=5, width=8)), "top_k is 5"),
        (with_attention(kv_heads=3), "a divisor of the 8 heads"),
        (with_attention(window=0), "window is 0"),
        (with_attention(latent=Latent(0, 8, rope_dim=16)), "rope_dim is 16"),
    ],
)
def test_a_model_made_by_hand_is_validated(change, message):
    valid = Model("mine", "llama", 128, 1000, False, (LAYER,), (0, 0))
    with pytest.raises(InputError, match=re.escape(message)):
        Model(**{**asdict(valid), **change})


def test_the_largest_sizes_are_counted_without_overflow_and_refused():
    attention = Attention(16, 16, 2**20, 2**20)
    layer = Layer(attention, 2**24, True, Experts(4, 4, 2**24))
    tower = VisionTower(4096, 2**20, layer)
    exact = 2 * 4096 * (19 * 2**44 + 4 * 2**20) + 2**20
    with pytest.raises(InputError, match=f"the number of parameters is {exact}, but must be at most"):
        Model("vast", "llama", 2**20, 1, True, (layer,), (0,) * 4096, vision=tower)


def test_it_prints_on_one_line():
    model = Model.load("qwen3-30b-a3b")
    expected = "<Model 'qwen3-30b-a3b': qwen3_moe, 48 layers, 30.5B parameters, 3.35B active>"
    assert repr(model) == pretty_repr(model, max_width=120) == expected


def test_loading_by_name_imports_no_hub_client():
    script = "import sys; from loadmaster.models import Model; Model.load('gpt2'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "loadmaster" in modules
    assert not {"huggingface_hub", "torch", "transformers"} & set(modules)
