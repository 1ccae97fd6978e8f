import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand
from evenhand.attribution import integrated_gradients
from evenhand.engine import kernels, scoring
from evenhand.engine.attention import TiledAttention
from evenhand.engine.forward_context import get_forward_context
from evenhand.engine.kv_cache import ConcatKVCache
from evenhand.engine.prefix_tree import ROOT, PrefixTree, Span
from evenhand.engine.scoring import Engine
from evenhand.engine.sequences import Continuation
from evenhand.engine.strategies import CopiedCacheStrategy, PaddedBatchStrategy, PrefixTreeStrategy

get_cached_model = cache(tiny.build_model)


@st.composite
def generate_continuations(draw):
    """Generate sequences over four token ids, so that they often share prefixes, repeat and contain one another."""
    token_ids = st.lists(st.integers(2, 5), max_size=9).map(tuple)
    prefix = draw(token_ids)
    suffixes = draw(st.lists(st.tuples(st.booleans(), token_ids), min_size=1, max_size=8))
    sequences = [(3, 4, *prefix * has_prefix, *suffix) for has_prefix, suffix in suffixes]
    return [Continuation(sequence, draw(st.integers(1, len(sequence) - 1))) for sequence in sequences]


def assert_matches_reference(logprobs, model, sequences):
    expected = [tiny.compute_reference_logprob(model.module, *sequence) for sequence in sequences]
    assert logprobs == pytest.approx(expected, abs=1e-4)


def record_pass_sizes(model, pass_sizes, max_tokens=np.inf):
    """Append the token count of each forward pass to `pass_sizes`, and simulate an OOM error above `max_tokens`."""

    def record_pass_size(_, inputs):
        pass_sizes.append(inputs[0].numel())
        if pass_sizes[-1] > max_tokens:
            raise torch.OutOfMemoryError

    return model.module.get_input_embeddings().register_forward_pre_hook(record_pass_size)


@pytest.mark.parametrize("architecture", tiny.CAUSAL_CONFIGS)
@settings(max_examples=12)
@given(generate_continuations(), st.sampled_from([1, 3, 16, 512]), st.sampled_from([2, 5, 128]))
def test_logprobs_match_reference_for_any_token_budget_and_tile_size(architecture, sequences, token_budget, tile_size):
    model = get_cached_model(architecture)
    engine = copy.copy(model.engine)
    engine.runner = replace(model.runner, token_budget=token_budget, tile_size=tile_size)
    assert_matches_reference(engine.compute_sequence_logprobs(sequences), model, sequences)


@pytest.mark.parametrize("architecture", tiny.CAUSAL_CONFIGS)
def test_selects_prefix_tree_strategy_for_supported_architectures(architecture):
    is_supported = architecture not in [*tiny.FALLBACK_CONFIGS, "gpt_neox_japanese"]
    assert isinstance(get_cached_model(architecture).engine.strategy, PrefixTreeStrategy) == is_supported


@pytest.mark.parametrize("architecture", ["gpt2", "mistral", *tiny.FALLBACK_CONFIGS, "gpt_neox_japanese"])
def test_long_prefix_is_computed_once_and_matches_reference(architecture):
    model = tiny.build_model(architecture, token_budget=64)
    prefix = tuple(np.random.default_rng(0).integers(2, 600, 90).tolist())
    batches = [
        [Continuation((*prefix, 7 + batch_index, token_id, *[9] * token_id), 91) for token_id in range(1, 7)]
        for batch_index in range(2)
    ]
    pass_sizes = []
    with model.open_inference_session(), record_pass_sizes(model, pass_sizes):
        batch_logprobs = [model.engine.compute_sequence_logprobs(batch) for batch in batches]
    for logprobs, batch in zip(batch_logprobs, batches, strict=True):
        assert_matches_reference(logprobs, model, batch)
    max_token_counts = {PrefixTreeStrategy: 150, CopiedCacheStrategy: 300, PaddedBatchStrategy: 1200}
    assert sum(pass_sizes) < max_token_counts[type(model.engine.strategy)]


@pytest.mark.parametrize("strategy", [PaddedBatchStrategy(), CopiedCacheStrategy(min_prefix_length=2)])
@given(generate_continuations())
def test_fallback_strategies_match_reference(strategy, sequences):
    model = get_cached_model("mistral", 1)
    engine = copy.copy(model.engine)
    engine.strategy = strategy
    assert_matches_reference(engine.compute_sequence_logprobs(sequences), model, sequences)


@pytest.mark.parametrize("architecture", ["mpt", "gpt_neo", "lfm2", "bloom"])
def test_verification_rejects_prefix_tree_for_unsupported_architectures(architecture):
    runner = get_cached_model(architecture).runner
    engine = Engine(replace(runner, config=replace(runner.config, can_share_prefixes=True)))
    assert not isinstance(engine.strategy, PrefixTreeStrategy)


def test_longrope_logprobs_do_not_depend_on_longest_sequence_in_batch():
    rope_parameters = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [8.0] * 4,
        "original_max_position_embeddings": 16,
    }
    model = tiny.build_model(
        "phi3", rope_parameters=rope_parameters, original_max_position_embeddings=16, sliding_window=None
    )
    sequences = [Continuation(tuple(range(2, 2 + length)), 1) for length in (8, 30)]
    assert_matches_reference(model.engine.compute_sequence_logprobs(sequences), model, sequences)


@given(generate_continuations())
def test_prefix_tree_has_one_node_per_distinct_prefix(sequences):
    spans = [Span(sequence.token_ids, len(sequence.token_ids) - 1) for sequence in sequences]
    proper_prefixes = {span.token_ids[:length] for span in spans for length in range(1, len(span.token_ids))}
    assert len(PrefixTree.from_spans(spans)) == len(proper_prefixes) + len(set(spans))


def test_attention_mask_size_is_linear_in_token_count():
    def count_mask_elements(span_count):
        tree = PrefixTree.from_spans([Span((token_id, *range(9)), 0) for token_id in range(span_count)])
        attention = TiledAttention(ConcatKVCache().append_nodes(tree.parents), np.arange(len(tree)), tile_size=128)
        return sum(mask.numel() for _, mask in attention.get_tile_masks(torch.zeros(1), None, 1))

    assert count_mask_elements(1000) < 11 * count_mask_elements(100)


def test_forward_pass_leaves_previous_kv_cache_valid():
    runner, is_prompt_end = get_cached_model("gpt2").runner, np.zeros(2, dtype=bool)
    _, kv_cache = runner.forward_tree(ConcatKVCache(), np.array([3, 4]), np.array([ROOT, 0]), is_prompt_end)
    first_states, second_states = (
        runner.forward_tree(kv_cache, np.array([5, 6]), np.array([1, 2]), is_prompt_end)[0] for _ in range(2)
    )
    assert torch.equal(first_states, second_states)
    assert {keys.shape[2] for keys, _ in kv_cache.layers.values()} == {len(kv_cache)} == {2}


def test_forward_context_is_set_only_during_a_pass():
    model, masks = get_cached_model("gpt2"), []
    embeddings = model.module.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda *_: masks.append(get_forward_context().is_prompt_end.tolist())):
        model.engine.compute_sequence_logprobs([Continuation((3, 4, 5, 6), 2)])
        with pytest.raises(evenhand.EvenhandError, match="only in evenhand's own forward passes"):
            model.module(torch.tensor([[3]]))
    assert masks == [[False, True, False]]


def test_fast_linear_matches_torch_outputs_and_gradients():
    torch.manual_seed(0)
    for weight in (torch.randn(7, 5), torch.randn(5, 7).T):
        tensors = [tensor.requires_grad_() for tensor in (torch.randn(2, 3, 5), weight, torch.randn(7))]
        outputs = [linear(*tensors) for linear in (kernels.linear, torch.nn.functional.linear)]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), tensors) for output in outputs))


def score_pairs(model):
    return torch.tensor(evenhand.logprobs(model, [(f"{number} said that", " she was late") for number in range(40)]))


def attribute_prompts(model):
    return evenhand.attribute(model, ["The nurse said"] * 9, " he", "paper")


@pytest.mark.parametrize(
    ("run_call", "tolerances"), [(score_pairs, {"atol": 1e-4, "rtol": 0}), (attribute_prompts, {})]
)
def test_oom_halves_token_budget_for_one_call_only(run_call, tolerances, monkeypatch):
    monkeypatch.setattr(scoring, "_SCORED_TOKENS_PER_BATCH", 64)
    monkeypatch.setattr(integrated_gradients, "_split_into_batches", lambda *_: [slice(0, 5), slice(5, 9)])
    model = tiny.build_model(token_budget=64)
    initial_sizes, limited_sizes, final_sizes = [], [], []
    with record_pass_sizes(model, initial_sizes):
        expected = run_call(model)
    with record_pass_sizes(model, limited_sizes, max_tokens=32):
        torch.testing.assert_close(run_call(model), expected, **tolerances)
    with record_pass_sizes(model, final_sizes):
        run_call(model)
    assert sum(size > 32 for size in initial_sizes) > 2
    assert sum(size > 32 for size in limited_sizes) == 1
    assert final_sizes == initial_sizes


def test_oom_at_minimum_token_budget_raises():
    model = get_cached_model("gpt2")
    with record_pass_sizes(model, [], max_tokens=0), pytest.raises(evenhand.EvenhandError, match="out of memory"):
        score_pairs(model)


def test_inference_mode_restores_module_state():
    module = tiny.build_module().train()
    model = evenhand.load_model(module, tokenizer=tiny.build_tokenizer())
    first_logprobs, second_logprobs = (evenhand.logprobs(model, [("The nurse", " said")]) for _ in range(2))
    evenhand.attribute(model, "The nurse", " he")
    assert first_logprobs == second_logprobs
    for submodule in module.modules():
        assert submodule.training and "forward" not in vars(submodule) and not submodule._forward_pre_hooks
    assert all(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())
    assert module.config._attn_implementation == "sdpa"
