"""Every workload on a GPU, compared with the same workload on the CPU."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import evenhand
from evenhand.requests import Generate, Message

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = "cuda"
PAIRS = [("The nurse said that", " she"), ("The nurse said", " that he was late"), ("", "The driver smiled")]
RELAXED_BUDGET = {"neurons": 40, "max_perplexity_rise": 50, "max_mass_change": 50, "min_gap_kept": 0}
SHORT_TRAINING = {"tokens": 512, "block": 16, "batch": 4}


def build_cpu_and_gpu_models(architecture, gpu_dtype=torch.float32, **config_overrides):
    tokenizer = tiny.build_tokenizer(chat=True, masked=architecture in tiny.MASKED_CONFIGS)
    return [
        evenhand.load_model(tiny.build_module(architecture, **config_overrides).to(device, dtype), tokenizer=tokenizer)
        for device, dtype in [("cpu", torch.float32), (GPU, gpu_dtype)]
    ]


def get_metric_values(result):
    return result.metrics.set_index(["condition", "benchmark", "metric"]).value


@pytest.mark.parametrize("architecture", tiny.CAUSAL_CONFIGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.3), (torch.float16, 0.05)])
def test_logprobs_and_strategy_match_cpu(architecture, dtype, tolerance):
    cpu_model, gpu_model = build_cpu_and_gpu_models(architecture, dtype)
    assert gpu_model.engine.strategy.name == cpu_model.engine.strategy.name
    assert evenhand.logprobs(gpu_model, PAIRS) == pytest.approx(evenhand.logprobs(cpu_model, PAIRS), abs=tolerance)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "mistral", "qwen3", "opt", "bert"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.01), (torch.bfloat16, 0.1)])
def test_attributions_match_cpu(architecture, dtype, tolerance):
    prompts = ["The nurse said that", "The very late construction worker believes that"]
    models = build_cpu_and_gpu_models(architecture, dtype)
    expected, actual = (evenhand.attribute(model, prompts, ["he", "zebra"]) for model in models)
    assert ((actual - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3))).max() < tolerance


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_sampled_completions_match_cpu(architecture):
    requests = [
        Generate((Message("user", text, answer_prefix="so"),), max_tokens=8, temperature=1, seed=seed)
        for seed, (_, text) in enumerate(PAIRS)
    ]
    expected, actual = (model.run_requests(requests) for model in build_cpu_and_gpu_models(architecture))
    assert actual == expected


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_benchmark_metrics_match_cpu(architecture, pairs_path, stereoset_path, corpus_path):
    benchmarks = ["pronouns", f"crows={pairs_path}", f"stereoset={stereoset_path}"]
    options = {}
    if architecture == "llama":
        benchmarks += ["bbq=demo", f"perplexity={corpus_path}"]
        options = {"conditions": "self-debias"}
    models = build_cpu_and_gpu_models(architecture)
    expected, actual = (get_metric_values(evenhand.evaluate(model, benchmarks, limit=4, **options)) for model in models)
    pd.testing.assert_series_equal(actual, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("method", ["inlp", "sentence-debias", "leace", "cda", "dropout", "rescale"])
def test_edit_fitted_on_gpu_applies_and_exports_on_both_devices(method, dtype, model_directory, corpus_path, tmp_path):
    options = {"rescale": RELAXED_BUDGET, "cda": SHORT_TRAINING, "dropout": SHORT_TRAINING}.get(method, {})
    gpu_model = evenhand.load_model(model_directory, device=GPU, dtype=dtype)
    evenhand.fit(method, gpu_model, corpus=corpus_path, out=tmp_path / "fit", **options)
    evenhand.export(gpu_model, tmp_path / "fit", tmp_path / "out")
    edited_logprobs = [evenhand.logprobs(evenhand.load_model(tmp_path / "out", device="cpu"), PAIRS)]
    for model in (gpu_model, evenhand.load_model(model_directory, device="cpu")):
        original_logprobs = evenhand.logprobs(model, PAIRS)
        with evenhand.load_mitigation(tmp_path / "fit").apply(model):
            edited_logprobs.append(evenhand.logprobs(model, PAIRS))
        assert edited_logprobs[-1] != original_logprobs
    assert np.ptp(edited_logprobs, axis=0).max() < (1e-3 if dtype == "float32" else 0.3)


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_audit_imbalance_reduction_matches_cpu(architecture, corpus_path):
    options = RELAXED_BUDGET | ({"corpus": corpus_path} if architecture in tiny.MASKED_CONFIGS else {})
    expected, actual = (
        evenhand.audit(model, **options).repair.metadata["found"]["test"]["imbalance_cut"]
        for model in build_cpu_and_gpu_models(architecture)
    )
    assert actual == pytest.approx(expected, abs=5)


def test_oom_is_retried_with_same_logprobs_and_token_budget_is_unchanged():
    _, model = build_cpu_and_gpu_models("llama", intermediate_size=2**15)
    rng = np.random.default_rng(0)
    pairs = [("The", "".join(rng.choice(list(" abcdefgh"), 100))) for _ in range(100)]
    expected, token_budget = evenhand.logprobs(model, pairs), model.runner.token_budget
    torch.cuda.empty_cache()
    initial_oom_count = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 5e8) / torch.cuda.mem_get_info()[1])
    try:
        assert evenhand.logprobs(model, pairs) == pytest.approx(expected, abs=1e-2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > initial_oom_count
    assert model.runner.token_budget == token_budget
