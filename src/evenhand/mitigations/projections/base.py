"""What INLP, SentenceDebias and LEACE share: mean-pooled final hidden states, and the edit that projects them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn

from evenhand.engine.prefix_tree import Span
from evenhand.engine.runner import OOMRetrier
from evenhand.errors import EvenhandError
from evenhand.mitigations.weight_edits import Projection
from evenhand.models import architectures
from evenhand.models.huggingface.engine_model import EngineModel
from evenhand.utils import progress

_BATCH_SIZE = 256
_MAX_SENTENCE_TOKENS = 128


def compute_pooled_states(model: EngineModel, sentences: Sequence[str], set_size: int = 1) -> Iterator[Tensor]:
    """Yield batches [sentence, hidden] of mean final hidden states, in float64.

    The batch size is a multiple of `set_size`, so that no counterfactual set is split between batches.
    """
    tokenizer = model.text_tokenizer
    max_length = min(_MAX_SENTENCE_TOKENS, tokenizer.context_length or _MAX_SENTENCE_TOKENS)
    output_start = 0 if model.info.is_masked else len(tokenizer.prefix_token_ids)
    retrier = OOMRetrier(replace(model.runner, head=architectures.get_head_input_projection(model.module)))
    with progress.track_stage("Computing sentence states", len(sentences)):
        for batch in batched(sentences, _BATCH_SIZE * set_size, strict=False):
            spans = [Span(token_ids[:max_length], output_start) for token_ids in tokenizer.encode(batch)]
            with torch.no_grad():
                states, row_indices = retrier.run_step(partial(model.engine.compute_hidden_states, spans))
            offsets = np.cumsum([0, *(span.output_count for span in spans[:-1])])
            pooled_states = nn.functional.embedding_bag(
                torch.from_numpy(row_indices), states.float().cpu(), torch.from_numpy(offsets)
            )
            if pooled_states.isnan().any():
                raise EvenhandError(
                    f"Model {model.name!r} returned NaN hidden states with dtype={model.module.dtype}. "
                    "Check its weights, or set `dtype='float32'`."
                )
            yield pooled_states.double()
            progress.advance_stage(len(spans))


def flatten_classes(classes: Sequence[Sequence[str]]) -> tuple[list[str], Tensor]:
    """Return the sentences of all `classes` in order, and the class index [sentence] of each."""
    labels = torch.repeat_interleave(torch.tensor(list(map(len, classes))))
    return [sentence for sentences in classes for sentence in sentences], labels


def build_projection(left: Tensor, right: Tensor, sentence_count: int) -> Projection:
    """Return the edit x − left @ right @ x, with `left` [hidden, rank] and `right` [rank, hidden]."""
    tensors = {"left": left.float().contiguous(), "right": right.float().contiguous()}
    return Projection(tensors=tensors, metadata={"sentences": sentence_count, "directions": len(right)})


def build_nullspace_projection(directions: Tensor, sentence_count: int) -> Projection:
    """Return the orthogonal projection that removes the orthonormal float64 `directions` [rank, hidden]."""
    return build_projection(directions.T, directions, sentence_count)
