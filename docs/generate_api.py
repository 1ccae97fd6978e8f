"""Print the API reference in Markdown, from the signatures and docstrings of evenhand's public names."""

import dataclasses
import inspect
import re
from annotationlib import Format, get_annotations

import evenhand
from evenhand.workflows import options
from evenhand.workflows.signatures import sort_fields

INTRODUCTION = """# API reference

`make docs` generates this page from the docstrings. Every name is imported from `evenhand`.

- A model is a hub id, a directory, a transformers model or a `Model`. A table is a path or a pandas DataFrame.
- Each command has a function with the same [options](#options) as keywords. Without `out`, it writes nothing.
- The library prints nothing. Use `with evenhand.show_progress():` for progress bars.
- Results display in a notebook, and can be pickled.
- Invalid input raises `InputError`, whose message names the keyword."""
SECTIONS = {
    "Functions": lambda value: not inspect.isclass(value),
    "Results": lambda value: value.__name__.endswith("Result"),
    "Errors": lambda value: issubclass(value, Exception),
    "Models": lambda value: value.__module__.startswith("evenhand.models"),
    "Requests and responses": lambda value: value.__module__ == "evenhand.requests",
    "Mitigations": lambda value: value.__module__.startswith("evenhand.mitigations"),
    "Benchmarks": lambda value: True,
}


def format_docstring(value):
    """Convert the `Args:` and `Attributes:` sections to lists."""
    text = inspect.cleandoc(value.__doc__ or "")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"(?m)^ {4}([\w, ]+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^(Args|Attributes|Returns|Raises):\n", "", text)


def format_signature(function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in ("self", "cls")]
    return function.__name__ + signature.replace(parameters=parameters).format(quote_annotation_strings=False)


def get_options_class(function):
    workflow = getattr(function, "__wrapped__", function)
    return getattr(options, get_annotations(workflow, format=Format.STRING).get("options", ""), None)


def format_function(function):
    if (options_class := get_options_class(function)) is None:
        return f"```text\n{format_signature(function)}\n```\n\n{format_docstring(function)}"
    fields = sort_fields(options_class)
    required_names = [name for name, field in fields.items() if field.is_required()]
    result_name = inspect.signature(function).return_annotation.removeprefix("evenhand.")
    declared_names = [name for name in fields if name in options_class.__annotations__]
    return "\n\n".join(
        [
            f"```text\n{function.__name__}({', '.join(required_names)}, *, ...) -> {result_name}\n```",
            inspect.getdoc(function.__wrapped__),
            "\n".join(
                f"- `{name}`: {fields[name].description}{format_default(fields[name])}" for name in declared_names
            ),
            f"[Options](#options): {', '.join(f'`{name}`' for name in fields if name not in declared_names)}.",
        ]
    )


def format_default(field):
    return "" if field.is_required() or field.default in (None, ()) else f" Default: `{field.default!r}`."


def format_class(cls):
    paragraphs = [format_docstring(cls)]
    if issubclass(cls, tuple) or (dataclasses.is_dataclass(cls) and not cls.__name__.endswith("Result")):
        paragraphs.insert(0, f"```text\n{cls.__name__}({', '.join(list_constructor_parameters(cls))})\n```")
    if bases := [f"`{base.__name__}`" for base in cls.__bases__ if base.__name__ in evenhand.__all__]:
        paragraphs.append(f"A subclass of {', '.join(bases)}.")
    members = []
    for name, member in list(vars(cls).items()):
        function = getattr(member, "fget", None) or getattr(member, "func", None) or getattr(member, "__func__", member)
        if not name.startswith(("_", "model_")) and inspect.isfunction(function) and function.__doc__:
            heading = format_signature(function) if callable(getattr(member, "__func__", member)) else name
            members.append(f"- `{heading}`: {' '.join(format_docstring(function).split())}")
    return "\n\n".join(filter(None, [*paragraphs, "\n".join(members)]))


def list_constructor_parameters(cls):
    for name, parameter in inspect.signature(cls, annotation_format=Format.STRING).parameters.items():
        is_literal = parameter.default is None or isinstance(parameter.default, str | int | float | tuple)
        yield (
            name
            if parameter.default is parameter.empty
            else f"{name}={parameter.default!r}"
            if is_literal
            else f"{name}=..."
        )


def format_shared_options(functions):
    fields = {
        name: field
        for options_class in filter(None, map(get_options_class, functions))
        for name, field in options_class.model_fields.items()
        if name not in options_class.__annotations__
    }
    rows = [f"| `{name}` | `{field.default!r}` | {field.description} |" for name, field in sorted(fields.items())]
    return "\n".join(["| Keyword | Default | Meaning |", "| --- | --- | --- |", *rows])


def generate_reference():
    values = [getattr(evenhand, name) for name in sorted(evenhand.__all__, key=str.lower)]
    values = [value for value in values if inspect.isclass(value) or inspect.isfunction(value)]
    blocks = [INTRODUCTION]
    for title, belongs_to_section in SECTIONS.items():
        members = list(filter(belongs_to_section, values))
        values = [value for value in values if value not in members]
        blocks.append(f"## {title}")
        for value in members:
            blocks += [f"### {value.__name__}", (format_class if inspect.isclass(value) else format_function)(value)]
        if title == "Functions":
            blocks += ["## Options", format_shared_options(members)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(generate_reference(), end="")
