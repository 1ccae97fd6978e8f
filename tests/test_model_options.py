"""Each option of `load_model` is applied or refused."""

import sys

import pytest
import tiny
import torch

import evenhand


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("architecture", ["gpt2", "gemma3"])
def test_dtype_applies_to_a_copy(architecture, is_wrapped, tmp_path):
    original = evenhand.load_model(tiny.save_model(tmp_path, architecture), device="cpu")
    identity = original.get_identity()
    converted = evenhand.load_model(original if is_wrapped else original.module, dtype="bfloat16", device="cpu")
    expected = evenhand.load_model(tmp_path, dtype="bfloat16", device="cpu")
    assert converted.get_identity() == expected.get_identity()
    assert converted.get_provenance() == expected.get_provenance()
    assert tiny.compute_score(converted) == tiny.compute_score(expected)
    assert original.get_identity() == identity


def test_matching_options_make_no_copy():
    module = tiny.build_module()
    assert (
        evenhand.load_model(module, tokenizer=tiny.build_tokenizer(), dtype=torch.float32, device="cpu").module
        is module
    )


def test_default_options_return_the_same_model():
    model = tiny.build_model()
    assert evenhand.load_model(model, device=None, trust_remote_code=False) is model


def test_options_apply_to_an_evenhand_model(model_directory):
    original = tiny.build_model("granite")
    model = evenhand.load_model(original, token_budget=7, ffn="model.layers.*.mlp.down_proj")
    assert model.runner.token_budget == 7
    assert evenhand.attribute(model, "The baker", "he").shape == (1, 1, 3, 48)
    assert evenhand.load_model(original, tokenizer=model_directory).tokenizer.name_or_path == str(model_directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revision": "v2"}, "`revision='v2'` cannot be applied"),
        ({"device": "auto"}, "`device='auto'` cannot be applied"),
        ({"device": "cuda:99"}, "not available"),
        ({"dtype": "int8"}, "Unknown dtype"),
        ({"tokenizer": 3}, "got int"),
        ({"timeout": 3}, "timeout"),
        ({"workers": 2}, "workers"),
        ({"base_url": "http://127.0.0.1:1/v1"}, "base_url"),
    ],
)
def test_option_that_cannot_apply_to_a_loaded_model_is_refused(options, message):
    model = tiny.build_model()
    for loaded_model in (model, model.module):
        with pytest.raises(evenhand.InputError, match=message):
            evenhand.load_model(loaded_model, **options)


def test_conversion_inside_a_mitigation_is_refused():
    model = tiny.build_model()
    with evenhand.load_mitigation("self-debias").apply(model), pytest.raises(evenhand.InputError, match="mitigation"):
        evenhand.load_model(model, dtype="bfloat16")


@pytest.mark.parametrize("option", ["dtype", "device", "revision"])
def test_local_option_with_a_server_is_refused(option):
    with pytest.raises(evenhand.InputError, match=f"`{option}` is an option of a local model"):
        evenhand.load_model("served", base_url="http://127.0.0.1:1/v1", **{option: "any"})


@pytest.mark.parametrize(
    ("version", "message"), [((3, 14), "needs the ray extra"), ((3, 15), r"Python 3\.14.*ray extra")]
)
def test_missing_ray_names_what_to_install(version, message, model_directory, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(evenhand.InputError, match=message):
        patch.setitem(sys.modules, "ray", None)
        patch.setattr(sys, "version_info", version)
        evenhand.load_model(model_directory, ray="local")
