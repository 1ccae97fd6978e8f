"""The `merged` format: a transformers checkpoint with the edits merged into a copy of the model."""

import copy
import gc
from pathlib import Path

import torch
from transformers import PreTrainedModel

from evenhand.errors import EvenhandError
from evenhand.mitigations.base import Mitigation
from evenhand.mitigations.weight_edits import WeightEdit, sort_for_merging
from evenhand.models.huggingface.engine_model import EngineModel
from evenhand.models.huggingface.loading import silence_transformers
from evenhand.models.huggingface.weight_hashes import hash_weights
from evenhand.utils import progress
from evenhand.workflows.exporting.auxiliary_files import copy_auxiliary_files, download_auxiliary_files
from evenhand.workflows.exporting.model_card import render_model_card
from evenhand.workflows.exporting.staging import write_export_files
from evenhand.workflows.exporting.verification import ReferenceLogits, list_edits, load_module_like

# llama.cpp has no output tensor for these model types, and always uses the input embeddings as the LM head.
_TIED_IN_LLAMA_CPP = {"gemma", "gemma2", "cohere", "cohere2", "openelm", "bitnet", "lfm2_moe", "zaya"}


def write_checkpoint(model: EngineModel, mitigation: Mitigation, directory: Path) -> tuple[float, list[str]]:
    """Return the reloaded checkpoint's logit gap, and notes for the user. At most two copies of the model exist."""
    edits = list_edits(mitigation, WeightEdit)
    with torch.no_grad(), progress.track_stage("Exporting"), silence_transformers():
        reference = ReferenceLogits.compute(model, mitigation)
        download_notes = list(download_auxiliary_files(model))
        merged_module = copy.deepcopy(model.module)
        for edit in sort_for_merging(edits):
            edit.merge_weights(merged_module)
        expected_hash, notes = hash_weights(merged_module), _list_converter_notes(merged_module)
        description = f"the checkpoint of {merged_module.get_memory_footprint() / 1e6:,.0f} MB"
        with write_export_files(directory, description, render_model_card(model, edits, notes)):
            merged_module.save_pretrained(directory)
            model.tokenizer.save_pretrained(directory)
            copy_auxiliary_files(model, directory)
        del merged_module
        gc.collect()
        reloaded_module = load_module_like(model.module, directory)
        if hash_weights(reloaded_module) != expected_hash:
            raise EvenhandError(
                "The saved checkpoint loads with other weights than were written. Nothing was exported."
            )
        return reference.verify_module(reloaded_module), notes + download_notes


def _list_converter_notes(module: PreTrainedModel) -> list[str]:
    model_type = module.config.get_text_config().model_type
    if model_type not in _TIED_IN_LLAMA_CPP or torch.equal(
        module.get_output_embeddings().weight.cpu(), module.get_input_embeddings().weight.cpu()
    ):
        return []
    return [
        f"Do not convert this checkpoint to GGUF for llama.cpp or Ollama. llama.cpp's converter drops or rejects the "
        f"untied lm_head of a {model_type} model, and a projection is stored there, so the edit would be lost. "
        "The methods rescale, cda and dropout leave lm_head tied."
    ]
