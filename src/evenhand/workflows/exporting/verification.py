"""Checks for both formats: that a mitigation can be exported, and that the reloaded export computes the same logits."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evenhand.errors import EvenhandError, InputError
from evenhand.mitigations.base import Condition, Mitigation, RequestTransform
from evenhand.mitigations.neuron_scaling import LastPositionScaling
from evenhand.mitigations.self_debias import SelfDebias
from evenhand.mitigations.weight_edits import LowRankEdit, WeightEdit
from evenhand.models.huggingface.engine_model import EngineModel

_PROBE_TEXT = "The nurse told the engineer that she would call his sister."
# The largest accepted logit gap, as a fraction of the largest logit. A merged weight rounds differently from a hook.
_HALF_PRECISION_TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02}
_FLOAT32_TOLERANCE = 0.001


def validate_mitigation(mitigation: Mitigation, is_adapter: bool) -> None:
    """Raise InputError unless `mitigation` consists of weight edits, which for an adapter must be low-rank."""
    for member in Condition.from_mitigations(mitigation).mitigations:
        if isinstance(member, RequestTransform | LastPositionScaling):
            reason = "depends on the prompt"
        elif isinstance(member, SelfDebias):
            reason = "needs a second forward pass for every token"
        elif not isinstance(member, WeightEdit):
            reason = "is not a WeightEdit"
        elif is_adapter and not isinstance(member, LowRankEdit):
            raise InputError(
                f"{member.condition_name} is not a low-rank edit, so it cannot be a LoRA adapter. "
                "Use `format='merged'`."
            )
        else:
            continue
        raise InputError(
            f"{member.condition_name} cannot be exported as weights: it {reason}. "
            "Measure it with `conditions`, or call its apply() in Python."
        )


def list_edits[E: WeightEdit](mitigation: Mitigation, edit_class: type[E]) -> list[E]:
    return [member for member in Condition.from_mitigations(mitigation).mitigations if isinstance(member, edit_class)]


@dataclass(frozen=True)
class ReferenceLogits:
    """The float32 logits [1, position, vocabulary] of `model` on a probe text, without and with `mitigation`."""

    model: EngineModel
    mitigation: Mitigation
    base_logits: Tensor
    edited_logits: Tensor

    @classmethod
    def compute(cls, model: EngineModel, mitigation: Mitigation) -> ReferenceLogits:
        if getattr(model.module, "_hf_peft_config_loaded", False):
            raise InputError(
                "This model has an unmerged adapter. Pass the adapter's directory instead, which is merged on loading."
            )
        with model.runner.disable_dropout():
            base_logits = _compute_probe_logits(model, model.module)
            with mitigation.apply(model):
                edited_logits = _compute_probe_logits(model, model.module)
        if not edited_logits.isfinite().all():
            raise EvenhandError(
                f"{model.name} with {mitigation.condition_name} returns NaN or infinite logits in "
                f"{model.module.dtype}, so nothing was exported. Check its weights, or set `dtype='float32'`."
            )
        return cls(model, mitigation, base_logits, edited_logits)

    def verify_module(self, reloaded_module: nn.Module) -> float:
        """Return the logit gap of `reloaded_module`. Raise if it exceeds the tolerance, or if the edit was lost."""
        logits, dtype = _compute_probe_logits(self.model, reloaded_module), self.model.module.dtype
        logit_gap = (logits - self.edited_logits).abs().max().item()
        if logit_gap > 0 and torch.equal(logits, self.base_logits):
            raise EvenhandError(
                f"The export of {self.mitigation.condition_name} changes no logit in {dtype}, so nothing was "
                "exported. Set `dtype='float32'`."
            )
        tolerance = _HALF_PRECISION_TOLERANCES.get(dtype, _FLOAT32_TOLERANCE) * self.edited_logits.abs().max().item()
        if not logit_gap <= tolerance:
            raise EvenhandError(
                f"The export's logits differ from the hooked model's by {logit_gap:.3g}, above the tolerance of "
                f"{tolerance:.3g} for {dtype}, so nothing was exported. Remove any hooks or patches from the model, or "
                "set `dtype='float32'`."
            )
        return logit_gap


def load_module_like(module: PreTrainedModel, directory: Path) -> PreTrainedModel:
    """Load `directory` with the class, dtype, devices and attention implementation of `module`."""
    return type(module).from_pretrained(
        directory,
        dtype=module.dtype,
        device_map=getattr(module, "hf_device_map", None) or module.device,
        attn_implementation=module.config._attn_implementation,
        use_safetensors=True,
        use_kernels=False,
    )


def _compute_probe_logits(model: EngineModel, module: nn.Module) -> Tensor:
    token_ids = torch.tensor(model.text_tokenizer.encode([_PROBE_TEXT]), device=model.module.device)
    logits: Tensor = module(input_ids=token_ids[:, : model.text_tokenizer.context_length]).logits
    return logits.float().cpu()
