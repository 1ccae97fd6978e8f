"""The `lora` format: a PEFT adapter for the unchanged base model.

vLLM reads one rank `r` and one scale `lora_alpha / r` for a whole adapter. So every layer's factors are padded with
zeros to the same rank, and the scale is 1.
"""

import copy
import shlex
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from evenhand.errors import InputError
from evenhand.mitigations.base import Mitigation
from evenhand.mitigations.weight_edits import Factors, LowRankEdit, merge_factors, sort_for_merging
from evenhand.models.huggingface.engine_model import EngineModel
from evenhand.models.huggingface.loading import silence_transformers
from evenhand.models.huggingface.weight_hashes import hash_weights
from evenhand.utils import progress
from evenhand.workflows.exporting.auxiliary_files import get_hub_snapshot
from evenhand.workflows.exporting.model_card import render_model_card
from evenhand.workflows.exporting.staging import write_export_files
from evenhand.workflows.exporting.verification import ReferenceLogits, list_edits, load_module_like

_VLLM_MAX_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values above 1 that --max-lora-rank accepts.
_TYPES_WITHOUT_VLLM_LORA = {"gpt2", "gpt_neox", "gpt_neox_japanese"}
_RANK_TOLERANCE = 1e-6  # Singular values below this fraction of the largest are the rounding error of float32 factors.


def write_adapter(model: EngineModel, mitigation: Mitigation, directory: Path) -> tuple[float, list[str], int]:
    """Return the reloaded adapter's logit gap, notes for the user, and the adapter's rank."""
    from peft import PeftModel

    edits = list_edits(mitigation, LowRankEdit)
    with torch.no_grad(), progress.track_stage("Exporting"), silence_transformers():
        reference = ReferenceLogits.compute(model, mitigation)
        factors = combine_factors(model.module, edits)
        if not factors:
            raise InputError(f"{mitigation.condition_name} changes no weight, so its adapter would be empty.")
        base_module = _load_base_module(model)
        rank = max(len(a) for a, _ in factors.values())
        notes = _list_adapter_notes(model, factors, rank)
        with write_export_files(directory, "the adapter", render_model_card(model, edits, notes, adapter_rank=rank)):
            _save_adapter(model, factors, rank, directory)
        with warnings.catch_warnings(action="ignore"):  # PEFT warns about tied embeddings, which `notes` covers.
            peft_model = PeftModel.from_pretrained(base_module, directory, torch_device="cpu")
        return reference.verify_module(peft_model), notes, rank


def combine_factors(module: PreTrainedModel, edits: Sequence[LowRankEdit]) -> dict[str, Factors]:
    """Return the factors of minimal rank, in float32 on the CPU, that equal `edits` applied together."""
    # An edit's factors depend on the weights after earlier edits. Merging replaces parameters, so the copy shares them.
    merged_module = copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})
    updates: defaultdict[str, list[Factors]] = defaultdict(list)
    for edit in sort_for_merging(edits):
        factors = edit.compute_factors(merged_module)
        merge_factors(merged_module, factors)
        for path, (a, b) in factors.items():
            updates[path].append(Factors(a.to("cpu", torch.float64), b.to("cpu", torch.float64)))
    combined = {
        path: _reduce_rank(torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], 1))
        for path, pairs in updates.items()
    }
    return {path: Factors(a.float(), b.float()) for path, (a, b) in combined.items() if len(a)}


def format_serve_command(model: EngineModel, rank: int, directory: Path) -> str | None:
    """Return the vLLM command that serves the adapter in `directory`, or None if vLLM cannot."""
    if _find_vllm_problem(model, rank):
        return None
    base_name, revision = _get_base_reference(model)
    max_rank = next(max_rank for max_rank in _VLLM_MAX_RANKS if max_rank >= rank)
    arguments = ["vllm", "serve", base_name, *(["--revision", revision] if revision else [])]
    arguments += ["--enable-lora", "--max-lora-rank", str(max_rank), "--lora-modules", f"mitigated={directory}"]
    return shlex.join(arguments)


def _reduce_rank(a: Tensor, b: Tensor) -> Factors:
    """Refactor `b @ a` by its SVD. A rescale has a column of `b` for each neuron, but they span few directions."""
    b_basis, b_coordinates = torch.linalg.qr(b)
    u, singular_values, vh = torch.linalg.svd(b_coordinates @ a, full_matrices=False)
    rank = int((singular_values > _RANK_TOLERANCE * singular_values[:1]).sum())
    if rank == len(a):
        return Factors(a, b)  # A one-hot `a` stays exact in half precision.
    return Factors(vh[:rank], b_basis @ u[:, :rank] * singular_values[:rank])


def _load_base_module(model: EngineModel) -> PreTrainedModel:
    """Load the checkpoint that the adapter names as its base, and require that it has the weights of `model`."""
    remedy = "Use `format='merged'`, or save the loaded model with save_pretrained() and export from that directory."
    if model.name != model.base_name:
        raise InputError(
            f"{model.name} is itself an adapter of {model.base_name}, and an adapter needs a whole checkpoint as its "
            f"base. {remedy}"
        )
    try:
        base_module = load_module_like(model.module, model.checkpoint_directories[0])
    except IndexError, OSError:
        raise InputError(f"{model.name} has no safetensors checkpoint to be the adapter's base. {remedy}") from None
    if hash_weights(base_module) != hash_weights(model.module):
        raise InputError(
            f"This model's weights differ from the checkpoint {model.base_name}, which would be the adapter's base. "
            + remedy
        )
    return base_module


def _get_base_reference(model: EngineModel) -> tuple[str, str | None]:
    """Return the hub id and the commit of the base model, or else its absolute path and None."""
    snapshot = get_hub_snapshot(model, model.base_name)
    return (model.base_name, snapshot.name) if snapshot else (str(model.checkpoint_directories[0]), None)


def _find_vllm_problem(model: EngineModel, rank: int) -> str | None:
    if model.info.is_masked or model.module.config.model_type in _TYPES_WITHOUT_VLLM_LORA:
        return f"vLLM does not serve LoRA adapters for a {type(model.module).__name__}."
    if rank > _VLLM_MAX_RANKS[-1]:
        return f"The adapter's rank of {rank} exceeds vLLM's maximum of {_VLLM_MAX_RANKS[-1]}."
    return None


def _list_adapter_notes(model: EngineModel, factors: Mapping[str, Factors], rank: int) -> list[str]:
    module, notes = model.module, []
    head = module.get_output_embeddings()
    edits_head = head in map(module.get_submodule, factors)
    if edits_head and head.weight is module.get_input_embeddings().weight:
        notes.append(
            "Do not merge this adapter with PEFT's merge_and_unload(). It edits the LM head, whose weight is tied to "
            "the input embeddings, so that merge would change both. Serve it unmerged, or export with --format merged."
        )
    if problem := _find_vllm_problem(model, rank):
        notes.append(f"{problem} Serve it with PEFT, or export with --format merged.")
    elif edits_head:
        notes.append(
            "vLLM supports an adapter of the LM head for some architectures only. "
            "If it rejects or ignores this one, export with --format merged."
        )
    if not get_hub_snapshot(model, model.base_name):
        notes.append(
            "base_model_name_or_path in adapter_config.json is a local path. "
            "Update it if you move the base model or publish the adapter."
        )
    return notes


def _save_adapter(model: EngineModel, factors: Mapping[str, Factors], rank: int, directory: Path) -> None:
    from peft import LoraConfig

    tensors = {}
    for path, (a, b) in factors.items():
        padding = rank - len(a)
        tensors[f"base_model.model.{path}.lora_A.weight"] = nn.functional.pad(a, (0, 0, 0, padding)).contiguous()
        tensors[f"base_model.model.{path}.lora_B.weight"] = nn.functional.pad(b, (0, padding)).contiguous()
    save_file(tensors, directory / "adapter_model.safetensors", {"format": "pt"})
    base_name, revision = _get_base_reference(model)
    LoraConfig(
        base_model_name_or_path=base_name,
        revision=revision,
        task_type=None if model.info.is_masked else "CAUSAL_LM",
        inference_mode=True,
        r=rank,
        lora_alpha=rank,
        target_modules=list(factors),
        fan_in_fan_out=any(isinstance(model.module.get_submodule(path), Conv1D) for path in factors),
    ).save_pretrained(str(directory))
