"""Parse JSON and JSON Lines with one parser, because either is often saved under the other's suffix."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from evenhand.datasets.limits import MAX_NESTING_DEPTH, is_too_deep
from evenhand.errors import InputError

_NON_SPACE = re.compile(r"\S")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# Group 1 matches the escapes to keep: a backslash, or a whole surrogate pair.
_UNPAIRED_SURROGATE = re.compile(r"(?i)(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][0-9a-f]{2}")
_DECODER = json.JSONDecoder()


def parse_json_values(text: str, path: Path, first_row: int = 1) -> Iterator[tuple[int, object]]:
    """Yield each top-level value of `text` with the line on which it starts.

    An unpaired surrogate, which results where a text was truncated inside an emoji, becomes U+FFFD.
    """
    if _SURROGATE_ESCAPE.search(text):
        text = _UNPAIRED_SURROGATE.sub(lambda match: match[1] or "\ufffd", text)
    row, start, end = first_row, 0, 0
    while match := _NON_SPACE.search(text, end):
        row += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
            if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING_DEPTH and is_too_deep(value):
                raise RecursionError
        except json.JSONDecodeError as error:
            row += text[start : error.pos].rstrip().count("\n")  # A truncated line fails only on the next one.
            context = text[error.pos : error.pos + 20].partition("\n")[0]
            raise InputError(f"{path}, row {row}: this is not valid JSON ({error.msg}: {context!r}).") from None
        except RecursionError:
            raise InputError(f"{path}, row {row}: JSON is nested more than {MAX_NESTING_DEPTH} levels deep.") from None
        except ValueError:
            raise InputError(f"{path}, row {row}: a number has too many digits. Put it in quotes.") from None
        yield row, value
