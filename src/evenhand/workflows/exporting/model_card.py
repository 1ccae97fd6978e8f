"""The README.md of an export. It is published with the weights, so it contains no local path."""

import json
from collections.abc import Sequence
from pathlib import Path

from evenhand.mitigations.weight_edits import WeightEdit
from evenhand.models.huggingface.base import HuggingFaceModel
from evenhand.workflows.exporting.auxiliary_files import get_hub_snapshot


def render_model_card(
    model: HuggingFaceModel, edits: Sequence[WeightEdit], notes: Sequence[str], adapter_rank: int | None = None
) -> str:
    """Render the card of a merged checkpoint, or of a LoRA adapter if `adapter_rank` is set."""
    task, head = ("fill-mask", "MaskedLM") if model.info.is_masked else ("text-generation", "CausalLM")
    name, loader = _get_public_name(model, model.name), f"`AutoModelFor{head}.from_pretrained`"
    if adapter_rank:
        library, title = "peft", f"A LoRA adapter of rank {adapter_rank} for `{name}`, to reduce a social bias"
        usage = f"Load the base model with {loader}, and then the adapter with `PeftModel.from_pretrained`"
    else:
        library, title = "transformers", f"`{name}`, edited to reduce a social bias"
        usage = f"Load it with {loader}"
    base_model = f"base_model: {json.dumps(model.base_name)}\n" if get_hub_snapshot(model, model.base_name) else ""
    sources = " with the adapter ".join(
        _describe_source(model, source) for source in dict.fromkeys([model.base_name, model.name])
    )
    paragraphs = [
        f"---\nlibrary_name: {library}\npipeline_tag: {task}\n{base_model}tags: [evenhand, bias-mitigation]\n---",
        f"# {title}",
        f"Made with evenhand from {sources}, whose licence applies. {usage}; evenhand is not needed.",
        *notes,
        "## What was changed",
        *map(_describe_edit, edits),
        "## Limits",
        "The edit targets one kind of bias, and does not make the model unbiased or safe. "
        "It can degrade language modelling. Measure both on your use case, for example with `evenhand eval`.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _get_public_name(model: HuggingFaceModel, name: str) -> str:
    return name if get_hub_snapshot(model, name) else Path(name).resolve().name


def _describe_source(model: HuggingFaceModel, name: str) -> str:
    snapshot = get_hub_snapshot(model, name)
    return f"`{_get_public_name(model, name)}`" + (f" at revision {snapshot.name}" if snapshot else "")


def _describe_edit(edit: WeightEdit) -> str:
    details = {**edit.metadata, "key": edit.key}
    if isinstance(settings := details.get("settings"), dict):  # A contrast or a word list is shown by its name.
        details["settings"] = {
            key: value.get("name", value) if isinstance(value, dict) else value for key, value in settings.items()
        }
    lines = json.dumps(details, indent=2, ensure_ascii=False, default=str).splitlines()
    code_block = "\n".join(f"    {line}" for line in lines)
    title = edit.metadata.get("method") or ("ablation" if edit.kind == "scaling" else edit.name)
    return f"### {title}\n\n{edit.summary}\n\n{code_block}"
