"""Resolve the values of `--with` to mitigations, and give each condition a unique name."""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import pandas as pd

from evenhand.benchmarks.metrics import BASE
from evenhand.datasets.tables import read_table
from evenhand.datasets.text import parse_integer
from evenhand.errors import InputError
from evenhand.mitigations.base import BASE_CONDITION, RECORD_FILE_NAME, Condition, Mitigation
from evenhand.mitigations.methods import FitMethod
from evenhand.registry import FIT_METHODS, MITIGATIONS
from evenhand.reports.audit import REPAIR
from evenhand.runs.manifest import read_manifest
from evenhand.utils.sequences import ensure_list
from evenhand.workflows.options import MitigationInput
from evenhand.workflows.results import LocateResult


def load_mitigation(mitigation: MitigationInput | Sequence[MitigationInput]) -> Mitigation:
    """Load a mitigation, to apply to a model or to pass as a condition.

    Args:
        mitigation: A built-in or plug-in name such as `self-debias:religion`, or a directory from `fit`, `locate` or
            `audit`. `A+B`, or a list, combines several in that order.
    """
    match mitigation:
        case Mitigation():
            return mitigation
        case LocateResult():
            return mitigation.ablation
        case str() | Path():
            return _resolve_specification(str(mitigation))
        case [member]:
            return load_mitigation(member)
        case [_, *_]:
            return Condition.from_mitigations(*map(load_mitigation, mitigation))
    raise InputError(f"A mitigation is a name, a directory or an instance of Mitigation, got {mitigation!r:.80}.")


def load_conditions(inputs: MitigationInput | Sequence[MitigationInput]) -> list[Condition]:
    """Return `base`, then one condition for each distinct input."""
    # By name, and by directory or else key.
    mitigations: dict[tuple[str, str | Path], Mitigation] = {(BASE, BASE_CONDITION.key): BASE_CONDITION}
    values: list[MitigationInput] = ensure_list(inputs)
    for value in values:
        if value != BASE:
            mitigation = load_mitigation(value)
            source = Path(value).resolve() if isinstance(value, str | Path) and Path(value).is_dir() else mitigation.key
            mitigations.setdefault((mitigation.condition_name, source), mitigation)
    name_counts = Counter(name for name, _ in mitigations)
    conditions: dict[str, Condition] = {}
    for (name, source), mitigation in mitigations.items():
        stem = name
        if name_counts[name] > 1 and isinstance(source, Path):  # As in `audit-a`, or `b-leace` for `runs/b/leace`.
            stem = f"{source.parent.name}-{name}" if source.name == name else source.name
        used_names = name_counts.keys() - {name} | conditions.keys()
        candidates = (f"{stem}-{index}" if index > 1 else stem for index in count(1))
        label = next(candidate for candidate in candidates if candidate not in used_names)
        conditions[label] = Condition.from_mitigations(mitigation, label=label)
    return list(conditions.values())


def _resolve_specification(specification: str) -> Mitigation:
    name = specification.partition(":")[0]
    if "+" not in specification and (mitigation_class := MITIGATIONS.load_class(name, Mitigation)):
        mitigation = mitigation_class.from_specification(specification)
        if specification in (name, mitigation.condition_name):
            return mitigation
        return Condition.from_mitigations(mitigation, label=specification)  # The label shows the values.
    if specification and Path(specification).is_dir():
        return _load_from_directory(Path(specification))
    if "+" in specification:
        return load_mitigation([member.strip() for member in specification.split("+")])
    if FIT_METHODS.load_class(name, FitMethod):
        raise InputError(f"{name} must be fitted first. Pass the output directory of evenhand fit {name}.")
    raise InputError(
        f"{specification!r} is neither a directory written by fit, locate or audit, nor one of: "
        f"{', '.join(MITIGATIONS.list_names())}."
    )


def _load_from_directory(directory: Path) -> Mitigation:
    """Load a fitted edit, the repair of an audit, or the ablation of the neurons that `locate` selected."""
    from evenhand.mitigations.neuron_scaling import NeuronScaling
    from evenhand.mitigations.serialization import load_edit
    from evenhand.mitigations.weight_edits import BaseModelReference

    for edit_directory in (directory / REPAIR, directory):
        if (edit_directory / RECORD_FILE_NAME).exists():
            return load_edit(edit_directory)
    if not (directory / "neurons.csv").exists():
        raise InputError(
            f"{directory} holds no finished mitigation. Pass the output directory of fit, locate or audit, or repeat "
            "that command to finish it."
        )
    model_record = read_manifest(directory).model
    base_model = BaseModelReference(model_record.name, model_record.identity["weights"])
    table = read_table(directory / "neurons.csv", ["layer", "neuron"])
    neurons = pd.DataFrame({column: table.parse_column(column, parse_integer) for column in ("layer", "neuron")})
    return NeuronScaling.build_ablation(directory.resolve().name, base_model, neurons)
