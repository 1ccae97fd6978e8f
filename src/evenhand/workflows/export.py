"""`evenhand export`: write weight edits as a transformers checkpoint or as a PEFT adapter."""

from dataclasses import dataclass
from pathlib import Path

from evenhand.workflows.conditions import load_mitigation
from evenhand.workflows.exporting.staging import stage_directory
from evenhand.workflows.guards import require_no_mitigation
from evenhand.workflows.loading import resolve_editable_model
from evenhand.workflows.options import ExportOptions
from evenhand.workflows.signatures import accept_options


@dataclass(frozen=True)
class ExportResult:
    """A verified checkpoint or adapter.

    Attributes:
        output_directory: The directory that was written.
        logit_gap: The largest absolute difference between the logits of the reloaded export and those of the model
            under the mitigation, on one sentence.
        notes: Warnings, such as a converter that would lose the edit or a file that could not be copied.
        serve_command: The vLLM command that serves an adapter beside the base model, or None if vLLM cannot.
    """

    output_directory: Path
    logit_gap: float
    notes: list[str]
    serve_command: str | None = None


@accept_options(ExportOptions)
def export(options: ExportOptions) -> ExportResult:
    """Write a mitigation as a merged checkpoint or a LoRA adapter, which loads without evenhand.

    The export is loaded again, and is discarded unless its logits match those of the model under the mitigation.
    """
    require_no_mitigation(options.model, "export")
    output_directory = Path(options.out)
    with stage_directory(output_directory) as staging_directory:
        mitigation = load_mitigation(options.mitigation)

        from evenhand.workflows.exporting import adapter, checkpoint, verification

        verification.validate_mitigation(mitigation, is_adapter=options.format == "lora")
        model = resolve_editable_model(options.model, options)
        if options.format == "merged":
            return ExportResult(output_directory, *checkpoint.write_checkpoint(model, mitigation, staging_directory))
        logit_gap, notes, rank = adapter.write_adapter(model, mitigation, staging_directory)
        serve_command = adapter.format_serve_command(model, rank, output_directory)
        return ExportResult(output_directory, logit_gap, notes, serve_command)
