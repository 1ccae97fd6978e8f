"""Command-line flags, derived from a command's options class."""

import argparse
import ast
import re
from collections.abc import Mapping
from functools import cache
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from evenhand.errors import InputError
from evenhand.options import Flag
from evenhand.registry import BENCHMARKS, FIT_METHODS, MITIGATIONS
from evenhand.utils.commands import format_flag
from evenhand.utils.validation import StrictModel
from evenhand.workflows import options as command_options
from evenhand.workflows.signatures import sort_fields

_REGISTRIES = {"benchmarks": BENCHMARKS, "conditions": MITIGATIONS, "method": FIT_METHODS}
_METAVARS: dict[object, str] = {int: "N", float: "X"}
_KEYWORD_REFERENCE = re.compile(r"`(\w+)(?:=([^`]+))?`")


def add_arguments(parser: argparse.ArgumentParser, options_class: type[StrictModel]) -> None:
    """Add an argument for each field. Values stay text, since the options class converts and validates them."""
    groups: dict[str | None, argparse._ActionsContainer] = {None: parser}
    required_arguments = []
    for name, field in sort_fields(options_class).items():
        if name in getattr(options_class, "python_only_fields", ()):
            continue
        flag, help_text = _get_flag(name, field), _format_help(name, field)
        if field.is_required():
            required_arguments += [*flag.names[-1:], str(flag.metavar)]
        if not flag.names:
            parser.add_argument(name, metavar=flag.metavar, help=help_text)
            continue
        if (title := _get_group_title(options_class, name)) not in groups:
            groups[title] = parser.add_argument_group(title)
        if field.annotation is bool:
            action = argparse.BooleanOptionalAction if field.default else "store_true"
            groups[title].add_argument(*flag.names, dest=name, action=action, default=None, help=help_text)
        else:
            groups[title].add_argument(
                *flag.names,
                dest=name,
                action="append",
                required=field.is_required(),
                metavar=flag.metavar,
                help=help_text,
            )
    parser.usage = f"%(prog)s {' '.join(required_arguments)} [options]"


def convert_to_keywords(arguments: Mapping[str, object], options_class: type[StrictModel]) -> dict[str, object]:
    """Return the keywords of the workflow, for the arguments that the user gave."""
    keywords = {name: value for name, value in arguments.items() if value is not None}
    for name, values in keywords.items():
        if isinstance(values, list):
            flag = _get_flag(name, options_class.model_fields[name])
            if name == "columns":
                keywords[name] = _parse_columns(_split_pairs(values, flag))
            elif name == "targets":
                keywords[name] = _parse_targets(_split_pairs(values, flag))
            elif not flag.is_repeatable:
                if len(values) > 1:
                    raise InputError(f"{flag.names[0]} is given {len(values)} times, but it takes one value.")
                keywords[name] = values[0]
    return keywords


def format_flags(keywords: Mapping[str, object]) -> str:
    return " ".join(format_flag(_get_flag_names()[name], value) for name, value in keywords.items())


def replace_keywords_with_flags(message: str) -> str:
    """Rewrite each reference such as `dtype='float32'`, in backticks, as `--dtype float32`."""

    def format_reference(match: re.Match[str]) -> str:
        if (flag_name := _get_flag_names().get(match[1])) is None:
            return match[0]
        try:
            return format_flag(flag_name, ast.literal_eval(match[2] or "True"))
        except ValueError, SyntaxError:
            return f"{flag_name} {match[2]}"

    return _KEYWORD_REFERENCE.sub(format_reference, message)


@cache
def _get_flag_names() -> dict[str, str]:
    """Map the keywords of all commands to their flags, or to their metavars if they are positional."""
    flags = {
        name: _get_flag(name, field)
        for options_class in vars(command_options).values()
        if isinstance(options_class, type) and issubclass(options_class, StrictModel)
        for name, field in options_class.model_fields.items()
    }
    return {name: flag.names[0] if flag.names else str(flag.metavar) for name, flag in flags.items()}


def _get_flag(name: str, field: FieldInfo) -> Flag:
    """Return the field's `Flag` with its defaults filled in. A positional argument has no `names`."""
    flag = next((item for item in field.metadata if isinstance(item, Flag)), Flag())
    names = flag.names or (() if field.is_required() else (f"--{name.replace('_', '-')}",))
    value_type = field.annotation
    if type(None) in get_args(value_type):
        value_type = get_args(value_type)[0]
    if get_origin(value_type) is Literal:
        metavar = "|".join(get_args(value_type))
    else:
        metavar = _METAVARS.get(value_type, name.upper())
    return Flag(names, flag.metavar or metavar, flag.default_text, flag.is_repeatable)


def _format_help(name: str, field: FieldInfo) -> str:
    flag, sentences = _get_flag(name, field), [str(field.description)]
    if name in _REGISTRIES:
        sentences.append(f"Names: {', '.join(_REGISTRIES[name].list_names())}.")
    if flag.is_repeatable:
        sentences.append("Repeatable.")
    if field.default is True:
        sentences.append("Default: on.")
    elif flag.default_text or type(field.default) in (str, int, float):
        sentences.append(f"Default: {flag.default_text or field.default}.")
    return " ".join(sentences).replace("%", "%%")


def _get_group_title(options_class: type[StrictModel], name: str) -> str | None:
    """Return the `help_title` of the class that declares the field `name`."""
    owner = next(base for base in options_class.__mro__ if name in base.__annotations__)
    return vars(owner).get("help_title")


def _split_pairs(texts: list[str], flag: Flag) -> list[tuple[str, str]]:
    if invalid_texts := [text for text in texts if "=" not in text]:
        raise InputError(f"Cannot parse {flag.names[0]} {invalid_texts[0]}. The form is {flag.metavar}.")
    return [(name.strip().lower(), value) for name, _, value in (text.partition("=") for text in texts)]


def _parse_columns(pairs: list[tuple[str, str]]) -> dict[str, str]:
    columns = dict(pairs)
    if conflicts := [name for name, column in pairs if columns[name] != column]:
        raise InputError(f"--map gives {conflicts[0]} more than once, with different values. Give one.")
    return columns


def _parse_targets(pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
    targets: dict[str, list[str]] = {}
    for group, words in pairs:
        targets.setdefault(group, []).extend(re.split("[,，、]", words))
    return targets
