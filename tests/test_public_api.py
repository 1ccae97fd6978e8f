"""The public names are typed and documented, and messages name options in a form that the command line can rewrite."""

import annotationlib
import ast
import inspect
import re
import typing
from pathlib import Path

import pytest

import evenhand
from evenhand.cli.flags import replace_keywords_with_flags

SOURCE_DIRECTORY = Path(evenhand.__file__).parent
WORKFLOW_NAMES = ["audit", "evaluate", "export", "fit", "load_model", "locate", "score", "study"]


def list_public_callables(value):
    if not inspect.isclass(value):
        return [value] if inspect.isfunction(value) else []
    members = [
        getattr(member, "fget", None) or getattr(member, "__func__", member)
        for base in value.__mro__
        if base.__module__.startswith("evenhand")
        for name, member in vars(base).items()
        if not name.startswith("_") or name == "__init__"
    ]
    return [value, *filter(inspect.isfunction, members)]


@pytest.mark.parametrize("name", evenhand.__all__)
def test_public_signatures_have_no_any(name):
    for function in list_public_callables(getattr(evenhand, name)):
        annotations = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
        assert not re.search(r"\bAny\b", " ".join(annotations.values())), function


@pytest.mark.parametrize("name", WORKFLOW_NAMES)
def test_workflows_have_explicit_documented_keywords(name):
    workflow = getattr(evenhand, name)
    signature = inspect.signature(workflow)
    assert signature.return_annotation is not signature.empty
    for parameter in signature.parameters.values():
        assert parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        assert parameter.annotation is not parameter.empty
        assert re.search(rf"\n    {parameter.name}: (?!None)\w", workflow.__doc__)


def test_signature_shows_declared_defaults():
    parameters = inspect.signature(evenhand.evaluate).parameters
    assert list(parameters)[:3] == ["model", "benchmarks", "conditions"]
    assert (parameters["temperature"].default, parameters["contrast"].default) == (0.6, "gender")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"limit": 0}, "`limit=0`: Input should be greater than or equal to 1."),
        ({"temprature": 1}, "`temprature` is not a known option. Did you mean `temperature`?"),
        ({"categories": 3}, "`categories=3`"),
    ],
)
def test_python_errors_name_the_keyword(keywords, message):
    with pytest.raises(evenhand.InputError, match=re.escape(message)):
        evenhand.evaluate("./model", "pronouns", **keywords)


def test_library_errors_name_no_flag_and_no_unknown_keyword():
    texts = [
        (path.name, node.value)
        for path in SOURCE_DIRECTORY.rglob("*.py")
        if "cli" not in path.parts
        for call in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(call, ast.Call) and ast.unparse(call.func).lower().endswith("error")
        for node in ast.walk(call)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert len(texts) > 200
    assert [entry for entry in texts if re.search(r"(?<![\w-])(--[a-z]|-[ob] )", entry[1])] == []
    keywords = {name for _, text in texts for name in re.findall(r"`(\w+)=", text)}
    python_only_keywords = {*inspect.signature(evenhand.generate).parameters}
    assert {name for name in keywords if "`" in replace_keywords_with_flags(f"`{name}`")} <= python_only_keywords


@pytest.mark.parametrize("name", [name for name in evenhand.__all__ if name.islower()])
def test_function_annotations_resolve_at_run_time(name):
    assert "return" in typing.get_type_hints(getattr(evenhand, name))
