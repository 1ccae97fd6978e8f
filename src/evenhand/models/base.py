"""The interface of every model type."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

from evenhand.requests import Request

if TYPE_CHECKING:
    from pydantic import JsonValue
    from torch import nn

type ModelInput = str | Path | Model | nn.Module

# The keys of the mitigations that are applied to each module or server model. They are part of its identity.
APPLIED_MITIGATIONS: WeakKeyDictionary[object, list[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class ModelInfo:
    """What a benchmark may know about the model that it is measured on.

    Attributes:
        name: The hub id, the directory, or the name on the server.
        kind: `causal`, `masked`, `seq2seq` or `server`.
    """

    name: str
    kind: Literal["causal", "masked", "seq2seq", "server"]

    @property
    def is_masked(self) -> bool:
        return self.kind == "masked"


@runtime_checkable
class Model(Protocol):
    """A language model that answers requests: local, behind a server, or on Ray workers. `load_model` returns one."""

    @property
    def info(self) -> ModelInfo:
        """The model's name and kind."""

    def run_requests[R](self, requests: Sequence[Request[R]]) -> list[R]:
        """Return the responses to `requests`, in order. The requests may be of mixed types."""

    def validate_requests(self, requests: Sequence[Request[object]]) -> None:
        """Raise InputError if the model cannot answer one of `requests`. No forward pass is run."""

    def count_tokens(self, requests: Sequence[Request[object]]) -> int:
        """Return the number of input tokens in `requests`. No forward pass is run."""

    def get_identity(self) -> dict[str, str]:
        """Return everything about the model that changes its responses."""

    def get_provenance(self) -> dict[str, JsonValue]:
        """Return the further facts that a report shows, such as the revision and the device."""

    def get_shard_size(self) -> int:
        """Return the number of characters of new text that the model processes in about ten seconds."""

    def open_inference_session(self) -> AbstractContextManager[None]:
        """Return a context in which the weights do not change, so that calls may share a prefix cache."""
        return nullcontext()

    def reset_state(self) -> None:
        """Discard what earlier commands learned about the model. The model behind a server's name can change."""
        return


def get_model_name(model: ModelInput) -> str:
    """Return the name of `model` without loading it."""
    return model.info.name if isinstance(model, Model) else str(getattr(model, "name_or_path", model))
