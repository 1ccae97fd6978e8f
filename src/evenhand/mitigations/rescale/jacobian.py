"""Gradients of a model's outputs with respect to the output of each FFN, at every position."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from evenhand.engine.runner import ModelRunner, OOMRetrier
from evenhand.models import architectures
from evenhand.models.huggingface.engine_model import EngineModel
from evenhand.models.targets import collate_targets, compute_group_probabilities, encode_targets
from evenhand.requests import TargetLogProbs


class LayerTrace(NamedTuple):
    """One FFN in one pass. Adding v to a neuron's output weights changes the output by Σ activation × gradient·v."""

    activations: Tensor  # [row, position, neuron]
    gradients: Tensor  # [row, position, hidden]

    def slice_positions(self, start: int, stop: int) -> LayerTrace:
        return LayerTrace(self.activations[:, start:stop], self.gradients[:, start:stop])


class TracedBatch(NamedTuple):
    """One forward pass over some prompts. A prompt has several rows if its targets have several tokens."""

    prompt_indices: list[int]  # [prompt], into the requests.
    outputs: Tensor  # [prompt, output], from `compute_contrasts_and_mass`.
    row_to_prompt: Tensor  # [row], into this batch's prompts.
    traces: list[list[LayerTrace]]  # By output, then by layer.


@contextmanager
def trace_ffn_layers(model: EngineModel, row_count: int) -> Iterator[Callable[[Tensor], list[LayerTrace]]]:
    """Hook one forward pass of `row_count` rows, and yield a function from a scalar output to each layer's trace."""
    activations: list[Tensor] = []
    perturbations: list[Tensor] = []

    def capture_activations(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        activations.append(inputs[0].detach())
        perturbations.append(torch.zeros_like(output, requires_grad=True))
        return output + perturbations[-1]

    def compute_traces(output: Tensor) -> list[LayerTrace]:
        layers = zip(activations, torch.autograd.grad(output, perturbations, retain_graph=True), strict=True)
        return [LayerTrace(*(tensor.reshape(row_count, -1, tensor.shape[-1]) for tensor in layer)) for layer in layers]

    with ExitStack() as stack, model.runner.enter_inference_mode(), torch.enable_grad():
        for projection in architectures.get_site_modules(model.module):
            stack.enter_context(projection.register_forward_hook(capture_activations))
        yield compute_traces


def compute_contrasts(logprobs: Tensor) -> Tensor:
    """Return the Helmert contrasts [prompt, group − 1] of `logprobs` [prompt, group].

    With two groups, the only contrast is the log-odds ln P(he) − ln P(she).
    """
    contrasts = [
        (logprobs[:, :index].mean(1) - logprobs[:, index]) * (2 * index / (index + 1)) ** 0.5
        for index in range(1, logprobs.shape[1])
    ]
    return torch.stack(contrasts, 1)


def compute_contrasts_and_mass(logprobs: Tensor) -> Tensor:
    """Return [prompt, group]: the contrasts of `logprobs`, and in the last column the log of the total probability."""
    return torch.column_stack([compute_contrasts(logprobs), logprobs.logsumexp(1)])


def trace_prompts(model: EngineModel, requests: Sequence[TargetLogProbs]) -> Iterator[TracedBatch]:
    """Yield the traces of the contrasts and the log mass of `requests`, longest prompts first."""
    targets = encode_targets(model.text_tokenizer, requests)
    token_counts = [len(target.spans) * max(len(span.token_ids) for span in target.spans) for target in targets]
    pending_indices = sorted(range(len(targets)), key=lambda index: -token_counts[index])

    def trace_next_batch(runner: ModelRunner) -> TracedBatch:
        prompt_indices = pending_indices[: max(1, runner.token_budget // token_counts[pending_indices[0]])]
        batch_targets = [targets[index] for index in prompt_indices]
        spans, row_to_prompt, output_indices = collate_targets(batch_targets)
        with trace_ffn_layers(model, len(spans)) as compute_traces:
            states = runner.forward_padded(spans)
            probabilities = compute_group_probabilities(model.engine.head, states, output_indices, batch_targets)
            outputs = compute_contrasts_and_mass(probabilities.log())
            traces = [compute_traces(column.sum()) for column in outputs.unbind(1)]
        return TracedBatch(prompt_indices, outputs.detach().float().cpu(), torch.from_numpy(row_to_prompt), traces)

    retrier = OOMRetrier(model.runner)
    while pending_indices:
        batch = retrier.run_step(trace_next_batch)
        del pending_indices[: len(batch.prompt_indices)]
        yield batch
