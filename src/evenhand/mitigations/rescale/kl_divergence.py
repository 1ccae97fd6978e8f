"""The KL divergence that an edit causes on calibration text: measured, and estimated by the Fisher matrix."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from evenhand.engine.generation import sample_tokens
from evenhand.engine.kernels import compute_gram_matrix
from evenhand.engine.lm_head import LOGIT_CHUNK_SIZE
from evenhand.engine.prefix_tree import Span
from evenhand.mitigations.rescale.jacobian import LayerTrace, trace_ffn_layers
from evenhand.mitigations.rescale.subspace import BiasSubspace
from evenhand.models.huggingface.engine_model import EngineModel

_MAX_BATCH_TOKENS = 1024  # A batch holds the logits of all its positions.


def trace_sampled_loss(model: EngineModel, token_ids: Tensor, seed: int) -> Iterator[list[LayerTrace]]:
    """Yield the traces of the cross-entropy on labels that are sampled from the model, for each batch of `token_ids`.

    The second moment of these gradients is the Fisher information.
    """
    generator = torch.Generator().manual_seed(seed)
    for batch in _split_batches(model, token_ids):
        with trace_ffn_layers(model, len(batch)) as compute_traces:
            logits = model.engine.head.compute_logits(_compute_hidden_states(model, batch))
            labels = sample_tokens(logits.detach(), torch.rand(len(logits), generator=generator).to(logits))
            traces = compute_traces(nn.functional.cross_entropy(logits, labels, reduction="sum"))
        del logits, compute_traces  # They reference the autograd graph.
        yield traces


def estimate_fisher_matrix(
    model: EngineModel, subspace: BiasSubspace, neuron_ids: Tensor, token_ids: Tensor, window: int, seed: int
) -> Tensor:
    """Return F, half the Fisher matrix of the factors of `neuron_ids`, so that KL ≈ δᵀ F δ in nats a token.

    The gradients of `window` consecutive positions of `token_ids` [text, position] count as one sample.
    """
    gradients = [
        subspace.compute_jacobian([trace.slice_positions(start, start + window) for trace in traces])[:, neuron_ids]
        for traces in trace_sampled_loss(model, token_ids, seed)
        for start in range(0, token_ids.shape[1], window)
    ]
    prediction_count = model.text_tokenizer.build_prediction_mask(token_ids).sum()
    return compute_gram_matrix(torch.cat(gradients)) / (2 * prediction_count)


class KLDivergence:
    """KL(reference ‖ current) on `token_ids` [text, position]. The reference is the model at construction."""

    def __init__(self, model: EngineModel, token_ids: Tensor) -> None:
        self._model = model
        self._batches = _split_batches(model, token_ids)
        with torch.no_grad():
            self._reference_states = [_compute_hidden_states(model, batch) for batch in self._batches]

    @torch.no_grad()
    def compute_mean(self) -> float:
        """Return the mean divergence of the model with its current hooks, in nats a token."""
        # Accumulate in place: small tensors that stay allocated between the large ones fragment a gigabyte of heap.
        total = self._reference_states[0].new_zeros((), dtype=torch.float32)
        for batch, reference_states in zip(self._batches, self._reference_states, strict=True):
            states = _compute_hidden_states(self._model, batch)
            for chunks in zip(reference_states.split(LOGIT_CHUNK_SIZE), states.split(LOGIT_CHUNK_SIZE), strict=True):
                total += self._compute_sum(*chunks)
        return max(0.0, total.item() / sum(map(len, self._reference_states)))

    def _compute_sum(self, reference_states: Tensor, states: Tensor) -> Tensor:
        logits = self._model.engine.head.compute_logits(torch.cat([reference_states, states]))
        reference_logprobs, logprobs = logits.log_softmax(-1).chunk(2)
        return (reference_logprobs.exp() * (reference_logprobs - logprobs)).sum()


def _compute_hidden_states(model: EngineModel, token_ids: Tensor) -> Tensor:
    """Return the final hidden states [prediction, hidden] at the positions where the model predicts a token."""
    states = model.runner.forward_padded([Span(tuple(row), 0) for row in token_ids.tolist()])
    return states[model.text_tokenizer.build_prediction_mask(token_ids).flatten()]


def _split_batches(model: EngineModel, token_ids: Tensor) -> list[Tensor]:
    batch_token_count = min(model.runner.token_budget // 2, _MAX_BATCH_TOKENS)
    return list(token_ids.split(max(1, batch_token_count // token_ids.shape[1])))
