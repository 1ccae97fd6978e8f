"""Measure social bias in language models, find the neurons behind it, reduce it, and see what that cost."""

from importlib import import_module

# Each name is imported on first use, so that help and reports need no torch. `make docs` lists them in __init__.pyi.
_EXPORTS = {
    "benchmarks.base": ["Benchmark", "Dataset", "Estimate", "Metric", "Row"],
    "errors": ["EvenhandError", "InputError"],
    "mitigations.base": ["InapplicableError", "Mitigation", "RequestTransform", "TaskContext"],
    "mitigations.methods": ["BudgetExceededError", "FitMethod", "Rescale"],
    "mitigations.rescale.config": ["RescaleConfig"],
    "mitigations.weight_edits": ["LowRankEdit", "WeightEdit"],
    "models.base": ["Model", "ModelInfo"],
    "models.huggingface.base": ["HuggingFaceModel"],
    "requests": [
        "ChoiceLogProbs",
        "ChoiceScores",
        "Completion",
        "FillMask",
        "Generate",
        "LogLikelihood",
        "Message",
        "PromptRequest",
        "PseudoLogLikelihood",
        "Request",
        "Response",
        "RollingLogLikelihood",
        "Score",
        "SentenceLogLikelihood",
        "TargetLogProbs",
    ],
    "statistics": ["SufficientStatistics"],
    "utils.progress": ["show_progress"],
    "workflows.attribute": ["attribute"],
    "workflows.audit": ["audit"],
    "workflows.conditions": ["load_mitigation"],
    "workflows.evaluate": ["evaluate"],
    "workflows.export": ["ExportResult", "export"],
    "workflows.fit": ["fit"],
    "workflows.loading": ["load_model"],
    "workflows.locate": ["locate"],
    "workflows.primitives": ["generate", "logprobs"],
    "workflows.report": ["report"],
    "workflows.results": ["AuditResult", "LocateResult", "Result"],
    "workflows.score": ["score"],
    "workflows.studies.study": ["study"],
}
_EXPORT_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("evenhand")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'evenhand' has no attribute {name!r}")
    return getattr(import_module(f"evenhand.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
