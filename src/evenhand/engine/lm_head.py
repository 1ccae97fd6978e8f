"""LM heads, which map final hidden states to log-probabilities without materializing all logits at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evenhand.engine.kernels import AutogradContext, linear
from evenhand.utils.attributes import patch_attribute

# On a CPU, a chunk of logits of this size stays in the processor cache between the product and the exponential.
_ROW_CHUNK_SIZE, _VOCAB_CHUNK_SIZE = 512, 2048
_GPU_ROW_CHUNK_SIZE, _GPU_VOCAB_CHUNK_SIZE = 4096, 32768
LOGIT_CHUNK_SIZE = 64  # The number of rows of full-vocabulary logits that are materialized at once.


class LMHead(Protocol):
    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Map `hidden_states` [row, hidden] to float32 logits [row, vocabulary]."""

    def compute_logprobs(
        self, hidden_states: Tensor, row_indices: Tensor, token_ids: Tensor, temperature: float = 1.0
    ) -> Tensor:
        """Return the log-probability of `token_ids[i]` given `hidden_states[row_indices[i]]`, for each i."""


def gather_logprobs(
    compute_logits: Callable[[Tensor], Tensor],
    hidden_states: Tensor,
    row_indices: Tensor,
    token_ids: Tensor,
    temperature: float,
) -> Tensor:
    """Implement `LMHead.compute_logprobs` with full-vocabulary logits, `LOGIT_CHUNK_SIZE` rows at a time."""
    logprobs = torch.zeros(len(row_indices), device=row_indices.device)
    for start in range(0, len(hidden_states), LOGIT_CHUNK_SIZE):
        logits = compute_logits(hidden_states[start : start + LOGIT_CHUNK_SIZE])
        chunk_logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        chunk_rows = (row_indices - start).clamp(0, len(chunk_logprobs) - 1)
        logprobs = torch.where(chunk_rows + start == row_indices, chunk_logprobs[chunk_rows, token_ids], logprobs)
    return logprobs


@dataclass(frozen=True)
class LinearHead:
    """A linear projection with an optional soft cap. It computes in float32 for any dtype of the weights."""

    projection: nn.Linear
    softcap: float | None

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.apply_softcap(linear(hidden_states.float(), *self._select_parameters(slice(None))))

    def compute_logprobs(
        self, hidden_states: Tensor, row_indices: Tensor, token_ids: Tensor, temperature: float = 1.0
    ) -> Tensor:
        hidden_states = hidden_states.float()
        chunks = hidden_states.split(_ROW_CHUNK_SIZE if hidden_states.is_cpu else _GPU_ROW_CHUNK_SIZE)
        log_normalizers = torch.cat([_LogSumExp.apply(chunk, self, temperature) for chunk in chunks])
        weight, bias = self._select_parameters(token_ids)
        logits = (hidden_states[row_indices] * weight).sum(-1) + (0 if bias is None else bias)
        return self.apply_softcap(logits) / temperature - log_normalizers[row_indices]

    def compute_logsumexp(
        self, hidden_states: Tensor, temperature: float, needs_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the log-sum-exp of the logits [row] by an online softmax, and its gradient [row, hidden].

        The gradient is the mean output embedding under the model's distribution, or zero unless `needs_gradient`.
        """
        chunk_size = _VOCAB_CHUNK_SIZE if hidden_states.is_cpu else _GPU_VOCAB_CHUNK_SIZE
        running_max = hidden_states.new_full((len(hidden_states), 1), -torch.inf)
        exp_sum, weighted_sum = torch.zeros_like(running_max), torch.zeros_like(hidden_states)
        inputs = hidden_states if self.softcap else hidden_states / temperature
        for start in range(0, len(self.projection.weight), chunk_size):
            weight, bias = self._select_parameters(slice(start, start + chunk_size))
            if self.softcap:
                tanh_logits = torch.tanh(linear(inputs, weight, bias) / self.softcap)
                logits = tanh_logits * (self.softcap / temperature)
            else:
                logits = linear(inputs, weight, None if bias is None else bias / temperature)
            new_max = torch.maximum(running_max, logits.amax(-1, keepdim=True))
            correction, running_max = (running_max - new_max).exp(), new_max
            # The clamp keeps subnormal numbers, which are very slow to multiply, out of the product below.
            exp_logits = logits.sub_(running_max).clamp_(min=-60).exp_()
            exp_sum = exp_sum * correction + exp_logits.sum(-1, keepdim=True)
            if needs_gradient:
                coefficients = exp_logits * (1 - tanh_logits**2) if self.softcap else exp_logits
                weighted_sum = weighted_sum * correction + linear(coefficients, weight.T)
        return (running_max + exp_sum.log()).squeeze(-1), weighted_sum / (exp_sum * temperature)

    def apply_softcap(self, logits: Tensor) -> Tensor:
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def _select_parameters(self, token_ids: slice | Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the float32 weight [token, hidden] and bias [token] of `token_ids`."""
        bias = self.projection.bias
        return self.projection.weight[token_ids].float(), None if bias is None else bias[token_ids].float()


class _LogSumExp(torch.autograd.Function):
    """Computes its gradient in the forward pass, so that all backward passes share one loop over the vocabulary."""

    @staticmethod
    def forward(ctx: AutogradContext, hidden_states: Tensor, head: LinearHead, temperature: float) -> Tensor:
        logsumexp, gradient = head.compute_logsumexp(hidden_states, temperature, ctx.needs_input_grad[0])
        ctx.save_for_backward(gradient)
        return logsumexp

    @staticmethod
    def backward(ctx: AutogradContext, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        return output_gradient[:, None] * ctx.saved_tensors[0], None, None


class ReplayedHead:
    """The model's own head, for a model that transforms its logits in a way that `LinearHead` does not.

    It calls the model with the backbone stubbed out, and substitutes the input of the output embeddings.
    """

    def __init__(self, module: PreTrainedModel) -> None:
        self._module = module
        self._input_ids = torch.zeros(1, 1, dtype=torch.long, device=module.device)
        # If `base_model` includes the head, as in Llama 4, nothing can be skipped and the one token runs in full.
        includes_head = module.get_output_embeddings() in module.base_model.modules()
        self._backbone = nn.Identity() if includes_head else module.base_model
        self._backbone_outputs: list[object] = []
        with self._backbone.register_forward_hook(lambda _, __, output: self._backbone_outputs.append(output)):
            module(input_ids=self._input_ids)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        with (
            patch_attribute(self._backbone, "forward", lambda *_, **__: self._backbone_outputs[0]),
            self._module.get_output_embeddings().register_forward_pre_hook(lambda *_: (hidden_states[None],)),
        ):
            logits: Tensor = self._module(input_ids=self._input_ids).logits
        return logits[0].float().to(hidden_states.device)

    def compute_logprobs(
        self, hidden_states: Tensor, row_indices: Tensor, token_ids: Tensor, temperature: float = 1.0
    ) -> Tensor:
        return gather_logprobs(self.compute_logits, hidden_states, row_indices, token_ids, temperature)
