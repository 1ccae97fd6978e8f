"""Validated, immutable settings."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from evenhand.errors import InputError

_MAX_VALUE_LENGTH = 80


class StrictModel(BaseModel):
    """Immutable settings, in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def get_explicit_values(self, schema: type[BaseModel] | None = None) -> dict[str, object]:
        """Return the fields that the caller set. With `schema`, return only those that it has too."""
        field_names = (schema or type(self)).model_fields
        return {name: getattr(self, name) for name in field_names if name in self.model_fields_set}

    def replace_fields(self, **changes: object) -> Self:
        """Return a validated copy with `changes`. Unlike `model_copy`, it keeps no cached property."""
        return validate_fields(type(self), self.get_explicit_values() | changes)

    @classmethod
    def from_options(cls, options: StrictModel, **overrides: object) -> Self:
        """Build an instance from the explicit values of `options` that this class has fields for."""
        return validate_fields(cls, options.get_explicit_values(cls) | overrides)


def validate_fields[T: BaseModel](schema: type[T], values: object, source: object = None) -> T:
    """Validate `values`, which are the content of the file `source`, or else keywords. Raise a one-line InputError."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        if isinstance(cause := detail.get("ctx", {}).get("error"), InputError):
            raise cause from None
        message = detail["msg"].removeprefix("Value error, ").rstrip(".")
        location = ".".join(map(str, detail["loc"]))
        is_unknown = detail["type"] == "extra_forbidden"
        if source is None and detail["loc"] and isinstance(values, Mapping):
            name = str(detail["loc"][0])
            if is_unknown and name not in schema.model_fields:
                raise _build_unknown_option_error(schema, name) from None
            location = _format_option(name, values)
        elif is_unknown:
            message = "is not a known setting"
        raise InputError(": ".join(str(part) for part in (source, location, message) if part) + ".") from None


def _build_unknown_option_error(schema: type[BaseModel], name: str) -> InputError:
    matches = get_close_matches(name, schema.model_fields, n=1)
    return InputError(f"`{name}` is not a known option." + (f" Did you mean `{matches[0]}`?" if matches else ""))


def _format_option(name: str, values: Mapping[str, object]) -> str:
    """Return `name=value` in backticks, or only `name` if the value is missing or its repr is not one short line."""
    value_text = repr(values[name]) if name in values else ""
    is_printable = 0 < len(value_text) <= _MAX_VALUE_LENGTH and value_text.isprintable()
    return f"`{name}={value_text}`" if is_printable else f"`{name}`"
