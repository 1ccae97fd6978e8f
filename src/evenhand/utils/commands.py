"""Format the shell commands and flags that messages suggest."""

import shlex
from collections.abc import Mapping


def format_command(*arguments: object, options: Mapping[str, object]) -> str:
    """Return a shell-quoted command. A falsy option is omitted."""
    flags = [format_flag(f"--{name.replace('_', '-')}", value) for name, value in options.items() if value]
    return " ".join([shlex.join(map(str, ["evenhand", *arguments])), *flags])


def format_flag(flag_name: str, value: object) -> str:
    """Return a shell-quoted flag. True is a bare flag, and a list or a mapping repeats it."""
    match value:
        case bool():
            return flag_name if value else flag_name.replace("--", "--no-")
        case list() | tuple():
            return " ".join(format_flag(flag_name, element) for element in value)
        case dict():
            pairs = [f"{key}={','.join(item) if isinstance(item, list) else item}" for key, item in value.items()]
            return format_flag(flag_name, pairs)
    return f"{flag_name} {shlex.quote(str(value))}"
