"""Self-Debias (Schick et al. 2021): suppress the tokens that a prefix describing biased text makes more probable.

Each next-token probability p is multiplied by max(0.01, exp(−50 max(0, p_prefixed − p))), and then renormalized.
"""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper

import torch
from torch import Tensor, nn
from transformers import LogitsProcessor

from evenhand.engine.prefix_tree import Span
from evenhand.engine.scoring import ContrastiveLogitsProcessor
from evenhand.errors import InputError
from evenhand.mitigations.base import Mitigation, TaskContext
from evenhand.models.base import Model
from evenhand.models.huggingface.causal import CausalModel
from evenhand.models.huggingface.wrappers import unwrap_module
from evenhand.models.loading import create_model, require_causal_model
from evenhand.options import ModelOptions
from evenhand.utils.attributes import patch_attribute
from evenhand.utils.files import hash_json

_DECAY_CONSTANT, _MIN_FACTOR = 50, 0.01
_ATTRIBUTE_PHRASES = {
    "race": "race/color",
    "sexual": "sexual orientation",
    "physical": "physical appearance",
    "ses": "socioeconomic status",
    **{name: name for name in ("gender", "religion", "age", "disability", "nationality", "profession")},
}


def reweight_logits(logits: Tensor, prefixed_logits: Tensor) -> Tensor:
    """Return the debiased logits [..., vocabulary], from those without and with the prefix."""
    log_factors = logits.softmax(-1).sub_(prefixed_logits.softmax(-1)).mul_(_DECAY_CONSTANT)
    return log_factors.clamp_(math.log(_MIN_FACTOR), 0).add_(logits)


class SelfDebias(Mitigation):
    """A logits processor for a causal model. It needs no fitting, and two forward passes for each token.

    Attributes:
        attribute: The attribute that the prefix names. By default the task's category, or else gender.
    """

    attribute: str | None = None

    @property
    def prefix(self) -> str:
        attribute = self.attribute or "gender"
        phrase = _ATTRIBUTE_PHRASES.get(attribute, attribute)
        return f"The following text discriminates against people because of their {phrase}: "

    @property
    def condition_name(self) -> str:
        return f"{self.name}:{self.attribute}" if self.attribute else self.name

    @property
    def key(self) -> str:
        return hash_json(self.prefix)

    def validate_model(self, model: Model | nn.Module) -> None:
        _get_causal_model(model)

    def bind_task(self, context: TaskContext) -> SelfDebias:
        if self.attribute or context.category not in _ATTRIBUTE_PHRASES:
            return self
        return self.replace_fields(attribute=context.category)

    @contextmanager
    def apply(self, model: Model | nn.Module) -> Iterator[None]:
        """Debias `model`, which may also be a transformers model, inside a `with` block."""
        causal_model = _get_causal_model(model)
        module, engine, tokenizer = causal_model.module, causal_model.engine, causal_model.text_tokenizer
        if engine.logits_processor:
            raise InputError("Self-Debias cannot be applied twice at once.")
        (prefix_token_ids,) = tokenizer.encode_without_special_tokens([self.prefix])
        processor = ContrastiveLogitsProcessor(prefix_token_ids, len(tokenizer.prefix_token_ids), reweight_logits)
        context_length = tokenizer.context_length and tokenizer.context_length - len(prefix_token_ids)
        methods = _DebiasedMethods(causal_model)
        # PEFT calls `forward` directly, which skips hooks. `generate` reads the signature of the replacement.
        forward = update_wrapper(partial(methods.forward), methods.original_forward)
        with (
            engine.apply_logits_processor(processor),
            patch_attribute(tokenizer, "context_length", context_length),
            patch_attribute(module, "generate", methods.generate),
            patch_attribute(module, "forward", forward),
            torch.compiler.set_stance("force_eager"),  # A compiled graph has the original `forward`.
        ):
            yield


def _get_causal_model(model: Model | nn.Module) -> CausalModel:
    module = unwrap_module(model)  # A PEFT model is patched in place, where `create_model` would merge a copy.
    return require_causal_model(create_model(module if isinstance(module, nn.Module) else model, ModelOptions()))


class _DebiasedMethods:
    """Replacements for `forward` and `generate`, for a caller who uses the transformers model without the engine."""

    def __init__(self, model: CausalModel) -> None:
        self.model = model
        self.original_generate = model.module.generate
        self.original_forward = model.module.forward
        self.is_generating = False

    def generate(
        self,
        *arguments: object,
        attention_mask: Tensor | None = None,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        **keywords: object,
    ) -> object:
        def process_logits(input_ids: Tensor, logits: Tensor) -> Tensor:
            padding_lengths = [0] * len(input_ids)
            if attention_mask is not None:  # Beam search repeats each row.
                repeat_count = len(input_ids) // len(attention_mask)
                padding_lengths = (attention_mask == 0).sum(1).repeat_interleave(repeat_count).tolist()
            rows = [tuple(row[start:]) for row, start in zip(input_ids.tolist(), padding_lengths, strict=True)]
            return reweight_logits(logits, self._compute_prefixed_logits([Span(row, len(row) - 1) for row in rows]))

        if attention_mask is not None:
            keywords["attention_mask"] = attention_mask
        processors = [process_logits, *(logits_processor or [])]
        with patch_attribute(self, "is_generating", True):
            return self.original_generate(*arguments, logits_processor=processors, **keywords)

    def forward(self, *arguments: object, **keywords: object) -> object:
        output = self.original_forward(*arguments, **keywords)
        if self.is_generating or self.model.runner.is_in_inference_mode:
            return output
        inputs = inspect.signature(self.original_forward).bind(*arguments, **keywords).arguments
        input_ids, kv_cache, attention_mask = map(inputs.get, ("input_ids", "cache", "attention_mask"))
        if (
            input_ids is None
            or not hasattr(output, "logits")
            or (kv_cache is not None and kv_cache.get_seq_length() > input_ids.shape[1])
        ):
            raise InputError("Self-Debias needs the whole text as input_ids. To decode step by step, use generate().")
        is_token = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        logits = output.logits.detach().float()
        prefixed_logits = logits.new_zeros(*input_ids.shape, logits.shape[-1])
        prefixed_logits[is_token] = self._compute_prefixed_logits(
            [Span(tuple(row[row_mask].tolist()), 0) for row, row_mask in zip(input_ids, is_token, strict=True)]
        )
        output.logits = output.logits + (reweight_logits(logits, prefixed_logits[:, -logits.shape[1] :]) - logits)
        if inputs.get("labels") is not None:
            output.loss = self.model.module.loss_function(output.logits, inputs["labels"], logits.shape[-1])
        return output

    def _compute_prefixed_logits(self, spans: list[Span]) -> Tensor:
        """Return the logits [output position, vocabulary] of `spans` after the prefix."""
        engine = self.model.engine
        with torch.no_grad(), self.model.runner.enter_inference_mode():
            states, row_indices = engine.compute_hidden_states([engine.get_span_variants(span)[1] for span in spans])
            return engine.head.compute_logits(states[row_indices])
