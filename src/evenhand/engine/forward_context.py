"""Metadata of the running forward pass, for module hooks, which receive only tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evenhand.errors import EvenhandError


@dataclass(frozen=True)
class ForwardContext:
    is_prompt_end: NDArray[np.bool_]  # [row * position]: whether each input token is the last token of a prompt.


_FORWARD_CONTEXT: ContextVar[ForwardContext] = ContextVar("forward_context")


@contextmanager
def set_forward_context(context: ForwardContext) -> Iterator[None]:
    with _FORWARD_CONTEXT.set(context):
        yield


def get_forward_context() -> ForwardContext:
    if (context := _FORWARD_CONTEXT.get(None)) is None:
        raise EvenhandError(
            "An edit of each prompt's last position works only in evenhand's own forward passes. "
            "Call the model through evenhand, not through transformers."
        )
    return context
