"""Turn a function of one options object into a function with one keyword for each option."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable
from functools import wraps
from typing import cast

from pydantic.fields import FieldInfo

from evenhand.models.huggingface.weight_hashes import cache_weight_hashes
from evenhand.utils.validation import StrictModel, validate_fields


def accept_options[**P, T: StrictModel, R](
    options_class: Callable[P, T],
) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Give a workflow the signature of `options_class`, for type checkers, editors and `help()`."""
    schema = cast(type[T], options_class)  # Only as a Callable does a class give its parameters to `P`.
    fields = sort_fields(schema)
    parameters = [_build_parameter(name, field) for name, field in fields.items()]

    def decorate(workflow: Callable[[T], R]) -> Callable[P, R]:
        # As text, so that a return type which needs torch is imported only when someone resolves it.
        return_annotation = get_annotations(workflow, format=Format.STRING)["return"]
        signature = inspect.Signature(parameters, return_annotation=return_annotation)

        @wraps(workflow, assigned=("__module__", "__name__", "__qualname__"))
        def call_workflow(*arguments: P.args, **keywords: P.kwargs) -> R:
            unknown = {name: keywords.pop(name) for name in keywords.keys() - fields}
            values = signature.bind(*arguments, **keywords).arguments | unknown
            with cache_weight_hashes():
                return workflow(validate_fields(schema, values))

        descriptions = "".join(f"\n    {name}: {field.description}" for name, field in fields.items())
        call_workflow.__doc__ = f"{inspect.getdoc(workflow)}\n\nArgs:{descriptions}\n"
        call_workflow.__signature__ = signature  # type: ignore[attr-defined]
        call_workflow.__annotations__ = {name: field.annotation for name, field in fields.items()}
        call_workflow.__annotations__["return"] = return_annotation
        return call_workflow

    return decorate


def sort_fields(options_class: type[StrictModel]) -> dict[str, FieldInfo]:
    """Return the positional fields, then the class's other fields, then the inherited ones."""

    def get_rank(name: str) -> tuple[bool, bool]:
        return options_class.model_fields[name].kw_only is not False, name not in options_class.__annotations__

    return {name: options_class.model_fields[name] for name in sorted(options_class.model_fields, key=get_rank)}


def _build_parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if field.kw_only is False else inspect.Parameter.KEYWORD_ONLY
    default = inspect.Parameter.empty if field.is_required() else field.default
    return inspect.Parameter(name, kind, default=default, annotation=field.annotation)
