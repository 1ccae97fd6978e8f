"""The base class of local models: a transformers module, its tokenizer, its identity, and request dispatch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, cast

import numpy as np
from pydantic import JsonValue
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from evenhand.engine.runner import ModelRunner
from evenhand.engine.verification import get_vocabulary_size
from evenhand.errors import EvenhandError, InputError
from evenhand.models import architectures
from evenhand.models.base import APPLIED_MITIGATIONS, Model, ModelInfo
from evenhand.models.huggingface.identity import hash_adapter_state, hash_config, hash_tokenizer
from evenhand.models.huggingface.weight_hashes import hash_exact_state, hash_weights
from evenhand.models.tokenization import TOKENIZER_BATCH_SIZE, TextTokenizer
from evenhand.requests import Request

_CPU_FLOPS_PER_SHARD, _GPU_FLOPS_PER_SHARD = 2e12, 1e15
_CHARACTERS_PER_TOKEN = 4
_MAX_SHARD_SIZE = 500_000


class RequestHandler(NamedTuple):
    """The two functions that take a list of requests of one type. `validate` runs no forward pass."""

    validate: Callable[..., object]
    run: Callable[..., Sequence[object]]


type RequestHandlers = Mapping[type[Request[object]], RequestHandler]


class HuggingFaceModel(Model):
    """A transformers model in this process.

    Attributes:
        module: The transformers model, which stays usable as such.
        tokenizer: The transformers tokenizer.
        name: The hub id or the directory that it was loaded from.
        revision: The hub commit, if it came from the hub.
        base_name: The hub id or the directory of the base model. It differs from `name` for an adapter.
        checkpoint_directories: The directories of its files: the base model's, then the adapter's.
        load_options: The options that another command needs, besides `name`, to load the same model.
    """

    kind: ClassVar[Literal["causal", "masked", "seq2seq"]]
    unsupported_request_reason: ClassVar[str]  # Follows the model's name in an error message.
    text_tokenizer_class: ClassVar[type[TextTokenizer]] = TextTokenizer

    def __init__(
        self,
        module: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        name: str,
        revision: str | None = None,
        token_budget: int | None = None,
    ) -> None:
        self.module = module
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self.base_name = name
        self.checkpoint_directories: list[Path] = []
        self.load_options: dict[str, JsonValue] = {}
        config = architectures.build_engine_config(module.config)
        self.text_tokenizer = self.text_tokenizer_class(tokenizer, config.context_length, get_vocabulary_size(module))
        self.runner = ModelRunner.from_module(module, config, token_budget)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {self.module.dtype} on {self.module.device}>"

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self.name, self.kind)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @property
    def eos_token_ids(self) -> set[int]:
        """The end-of-sequence ids of the generation configuration and of the tokenizer."""
        configured = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        token_ids = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.eos_token_id]
        return {token_id for token_id in token_ids if token_id is not None}

    def run_requests[R](self, requests: Sequence[Request[R]]) -> list[R]:
        responses: dict[int, object] = {}
        for handler, indices in self._group_requests(requests).items():
            responses.update(zip(indices, handler.run([requests[index] for index in indices]), strict=True))
        return [cast("R", responses[index]) for index in range(len(requests))]

    def validate_requests(self, requests: Sequence[Request[object]]) -> None:
        for handler, indices in self._group_requests(requests).items():
            handler.validate([requests[index] for index in indices])

    def count_tokens(self, requests: Sequence[Request[object]]) -> int:
        return sum(map(self._count_batch_tokens, batched(requests, TOKENIZER_BATCH_SIZE, strict=False)))

    def get_identity(self) -> dict[str, str]:
        generation_config = getattr(self.module, "generation_config", None)  # A masked model has none.
        identity = {
            "weights": hash_weights(self.module),
            "config": hash_config(self.module.config),
            "tokenizer": hash_tokenizer(self.tokenizer),
            "dtype": str(self.module.dtype).removeprefix("torch."),
            "exact weights and buffers": hash_exact_state(self.module),
            "adapter state": hash_adapter_state(self.module),
            "end-of-sequence ids": str(sorted(self.eos_token_ids)),
            "decoder start id": str(getattr(generation_config, "decoder_start_token_id", None)),
        }
        if mitigation_keys := APPLIED_MITIGATIONS.get(self.module):
            identity["applied mitigations"] = " ".join(mitigation_keys)
        return identity

    def get_provenance(self) -> dict[str, JsonValue]:
        return {"revision": self.revision, "device": str(self.module.device), "loaded_with": self.load_options}

    def get_shard_size(self) -> int:
        flops = _CPU_FLOPS_PER_SHARD if self.module.device.type == "cpu" else _GPU_FLOPS_PER_SHARD
        return int(min(flops / (2 * self.module.num_parameters()) * _CHARACTERS_PER_TOKEN, _MAX_SHARD_SIZE))

    @contextmanager
    def open_inference_session(self) -> Iterator[None]:
        with self.runner.enter_inference_mode():
            yield

    def raise_if_nan(self, logprobs: Sequence[float] | Sequence[Sequence[float]]) -> None:
        if (is_nan := np.isnan(logprobs)).any():
            raise EvenhandError(
                f"Model {self.name!r} returned NaN for {is_nan.sum():,} of {is_nan.size:,} log-probabilities with "
                f"dtype={self.module.dtype}. Check its weights, or set `dtype='float32'`."
            )

    def _get_handlers(self) -> RequestHandlers:
        """Return the handler of each request type that the model supports."""
        return {}

    def _group_requests(self, requests: Sequence[Request[object]]) -> dict[RequestHandler, list[int]]:
        """Return the indices of each handler's requests. Raise InputError if a request has no handler."""
        indices_by_type = defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_type[type(request)].append(index)
        handlers, groups = self._get_handlers(), defaultdict[RequestHandler, list[int]](list)
        for request_type, indices in indices_by_type.items():
            handler = next((handlers[base] for base in request_type.__mro__ if base in handlers), None)
            if handler is None:
                raise InputError(
                    f"{self.name} cannot answer a {request_type.__name__} request: {self.unsupported_request_reason}"
                )
            groups[handler] += indices
        return groups

    def _count_batch_tokens(self, requests: Sequence[Request[object]]) -> int:
        return sum(map(len, self.text_tokenizer.encode([request.format_text() for request in requests])))
