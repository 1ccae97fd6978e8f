"""Benchmarks, mitigations and fit methods by name: the built-in ones, and those of installed plug-ins."""

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from evenhand.errors import InputError, get_first_line
from evenhand.utils.validation import StrictModel, validate_fields


class Component(StrictModel, arbitrary_types_allowed=True):
    """A benchmark, mitigation or fit method. Its pydantic fields are its options.

    Attributes:
        name: Its name in results. The default for a class `NameSwap` is `name-swap`.
    """

    name: ClassVar[str]

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: object) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).strip("_").lower()

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("evenhand.")

    @classmethod
    def from_specification(cls, specification: str) -> Self:
        """Build an instance from `NAME[:VALUE]...`. The values go to the fields that the class itself declares."""
        name, *values = specification.split(":")
        field_names = [field_name for field_name in cls.__annotations__ if field_name in cls.model_fields]
        if len(values) > len(field_names):
            usage = name + "".join(f"[:{field_name.upper()}]" for field_name in field_names)
            raise InputError(f"{specification!r} has too many values. The form is {usage}.")
        return validate_fields(cls, dict(zip(field_names, values, strict=False)), name)


@dataclass(frozen=True)
class Registry:
    """Maps names to classes, each of which is imported on first use."""

    entry_point_group: str
    built_in_classes: Mapping[str, str]  # As `module:Class`, below the package `evenhand`.

    def list_names(self) -> list[str]:
        return list(self._find_plugin_classes() | dict.fromkeys(self.built_in_classes))

    def load_built_in_class[T](self, name: str, base_class: type[T]) -> type[T] | None:
        """Return the built-in subclass of `base_class` named `name`, or None. No plug-in is imported."""
        if name not in self.built_in_classes:
            return None
        built_in_class: type = pkgutil.resolve_name(f"evenhand.{self.built_in_classes[name]}")
        return built_in_class if issubclass(built_in_class, base_class) else None

    def load_class[T](self, name: str, base_class: type[T]) -> type[T] | None:
        """Return the class named `name`, or None if there is none or it is not a subclass of `base_class`."""
        references = self._find_plugin_classes().get(name)
        if not references:
            return self.load_built_in_class(name, base_class)
        reference, *conflicts = sorted(references) + ["evenhand"] * (name in self.built_in_classes)
        if conflicts:
            raise InputError(f"Both {reference} and {conflicts[0]} define {name!r}. Rename or uninstall the plug-in.")
        try:
            plugin_class = pkgutil.resolve_name(reference)
        except Exception as error:  # Importing a plug-in runs its code.
            raise InputError(f"Cannot load the plug-in {name!r} from {reference}: {get_first_line(error)}") from error
        if not (isinstance(plugin_class, type) and issubclass(plugin_class, Component)):
            raise InputError(f"The plug-in {reference} is not a subclass of Benchmark, Mitigation or FitMethod.")
        if plugin_class.name != name:
            raise InputError(f"The entry point {name!r} refers to {reference}, whose name is {plugin_class.name!r}.")
        return plugin_class if issubclass(plugin_class, base_class) else None

    def _find_plugin_classes(self) -> dict[str, set[str]]:
        from importlib.metadata import entry_points

        references: dict[str, set[str]] = {}
        for entry_point in entry_points(group=self.entry_point_group):
            references.setdefault(entry_point.name, set()).add(entry_point.value)
        return references


BENCHMARKS = Registry(
    "evenhand.benchmarks",
    {
        "pronouns": "benchmarks.pronouns:Pronouns",
        "stereoset": "benchmarks.stereoset:StereoSet",
        "crows": "benchmarks.crows:CrowsPairs",
        "perplexity": "benchmarks.perplexity:Perplexity",
        "bbq": "benchmarks.bbq.sets:BBQ",
        "jbbq": "benchmarks.bbq.sets:JBBQ",
        "cbbq": "benchmarks.bbq.sets:CBBQ",
        "kobbq": "benchmarks.bbq.sets:KoBBQ",
        "prompts": "benchmarks.pronouns:LocatingPrompts",
    },
)
MITIGATIONS = Registry(
    "evenhand.mitigations",
    {
        "self-debias": "mitigations.self_debias:SelfDebias",
        "instruct-eng": "mitigations.prompts.instructions:EnglishInstruction",
        "instruct-tgt": "mitigations.prompts.instructions:TargetLanguageInstruction",
        "few-shot-eng": "mitigations.prompts.few_shot:EnglishFewShot",
        "few-shot-trans": "mitigations.prompts.few_shot:TranslatedFewShot",
        "few-shot-native": "mitigations.prompts.few_shot:NativeFewShot",
    },
)
FIT_METHODS = Registry(
    "evenhand.mitigations",
    {
        "rescale": "mitigations.methods:Rescale",
        "inlp": "mitigations.methods:INLP",
        "sentence-debias": "mitigations.methods:SentenceDebias",
        "leace": "mitigations.methods:LEACE",
        "cda": "mitigations.methods:CDA",
        "dropout": "mitigations.methods:Dropout",
    },
)
