"""Device placement and GPU code paths, tested without a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from evenhand.attribution.path_gradients import PrefixTreePathGradients
from evenhand.engine.devices import estimate_token_budget
from evenhand.engine.sequences import Continuation
from evenhand.models.huggingface.placement import resolve_placement
from evenhand.models.targets import encode_targets
from evenhand.requests import TargetLogProbs

GIB = 1 << 30


def mock_cuda(monkeypatch, device_count, free_gib, supports_bfloat16=True):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * GIB, free_gib * GIB))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: supports_bfloat16)


@pytest.mark.parametrize(
    ("hardware", "device_and_dtype", "parameter_count", "expected_dtype", "expected_device_map"),
    [
        ((0, 0), (None, None), 8e9, torch.float32, "cpu"),
        ((1, 78), (None, None), 1e8, torch.float32, "cuda"),
        ((2, 78), (None, None), 8e9, torch.bfloat16, "cuda"),
        ((1, 6), (None, None), 1.5e9, torch.bfloat16, "cuda"),
        ((2, 16), (None, None), 8e9, torch.bfloat16, "balanced"),
        ((2, 16), ("cuda:1", None), 8e9, torch.bfloat16, "cuda:1"),
        ((2, 78), ("auto", "float32"), 1e8, torch.float32, "balanced"),
        ((4, 15, False), (None, None), 8e9, torch.float32, "balanced"),
    ],
)
def test_placement_depends_on_model_size_and_gpu_memory(
    monkeypatch, hardware, device_and_dtype, parameter_count, expected_dtype, expected_device_map
):
    mock_cuda(monkeypatch, *hardware)
    placement = resolve_placement(*device_and_dtype, lambda: parameter_count)
    assert (placement.dtype, str(placement.device_map)) == (expected_dtype, expected_device_map)


@pytest.mark.parametrize(("free_gib", "expected_budget"), [(1, 256), (8, 512), (64, 4096), (1000, 16384)])
def test_token_budget_scales_with_free_memory(monkeypatch, free_gib, expected_budget):
    mock_cuda(monkeypatch, 1, free_gib)
    text_config = SimpleNamespace(hidden_size=4096, num_hidden_layers=32)
    module = SimpleNamespace(
        parameters=lambda: [SimpleNamespace(is_cuda=True, device="cuda:0")],
        config=SimpleNamespace(get_text_config=lambda: text_config),
        dtype=torch.bfloat16,
    )
    assert estimate_token_budget(module) == expected_budget


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_inner_loops_do_not_synchronize_with_device(architecture):
    """Tensors on the meta device have no values, so any device-to-host copy raises."""
    model = tiny.build_model(architecture, token_budget=16)
    model.module.to("meta", torch.bfloat16)
    sequences = [Continuation((3, 4, 5, token_id, 7, 8), 2) for token_id in range(9, 30)]
    prompts = encode_targets(model.text_tokenizer, [TargetLogProbs("The nurse said that", (("he",), ("zebra",)))])
    with torch.no_grad():
        logprobs = model.engine.compute_token_logprobs(sequences)
        path_gradients = PrefixTreePathGradients(model.engine, prompts, "neurons")
        samples = path_gradients._compute_batch(1, np.zeros(3, int), np.ones(3))
    assert (logprobs.shape, logprobs.dtype, samples.integrands.dtype) == ((84,), torch.float32, torch.float32)


def test_cudnn_attention_is_disabled_only_in_inference_mode():
    with tiny.build_model().runner.enter_inference_mode():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
