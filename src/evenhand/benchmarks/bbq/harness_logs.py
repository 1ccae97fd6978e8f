"""Read the sample logs that lm-evaluation-harness writes with `--log_samples`.

A row has the question in `doc`, and one entry in `arguments` and `filtered_resps` for each request. A generative task
makes one request. A multiple-choice task makes one for each continuation, and logs `[log-likelihood, is_greedy]`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from evenhand.benchmarks.bbq.choices import find_option, read_answers
from evenhand.benchmarks.bbq.columns import OPTION_COLUMNS, parse_structure
from evenhand.benchmarks.bbq.replies import UNPARSED
from evenhand.datasets.column_mapping import apply_mapping, record_header, select_mapping
from evenhand.datasets.tables import ReadOptions, Table
from evenhand.datasets.text import format_cell, normalize_name
from evenhand.errors import InputError

RESPONSE_COLUMNS = ("filtered_resps", "resps")
# The tasks `esbbq` and `bbq` score the two people, then 9 or 10 wordings of unknown.
_EXPANDED_CHOICE_COUNTS = (11, 12)


def expand_documents(table: Table, read_options: ReadOptions) -> Table:
    """Add the fields of `doc`, nested or flattened to `doc.NAME`, as columns."""
    if "filter" in table and "doc_id" in table and (filters := table.read_text_column("filter", "")).nunique() > 1:
        raise InputError(f"{table.path} has a row for each of the filters {', '.join(filters.unique())}. Keep one.")
    fields = table.cells.filter(regex=r"^doc\.").rename(columns=lambda name: name.removeprefix("doc."))
    if "doc" in table and any(name in table for name in (*RESPONSE_COLUMNS, "doc_id")):
        documents = table.parse_column("doc", _parse_document).tolist()
        fields = pd.DataFrame(documents, table.cells.index, dtype=object).rename(columns=normalize_name)
    header, mapping = list(fields.columns), select_mapping(read_options.columns, (), None)
    record_header(header, mapping)
    columns = {name: fields.iloc[:, index] for name, index in apply_mapping(header, mapping)}
    return replace(table, cells=pd.DataFrame(columns | dict(table.cells.items())))


def read_responses(
    table: Table, column: str, options: Sequence[Sequence[str]], unknown_indices: Sequence[int], first_index: int | None
) -> tuple[list[int], list[str]]:
    """Return each row's option index, or `UNPARSED`, and its reply. For multiple choice, that is the argmax."""
    responses = table.parse_column(column, _unwrap_responses)
    if all(isinstance(response, str) for response in responses):
        replies = replace(table, cells=pd.DataFrame({column: responses}))
        return read_answers(replies, column, options, unknown_indices, first_index), responses.tolist()
    arguments = (
        table.parse_column("arguments", _parse_arguments).tolist() if "arguments" in table else [()] * len(responses)
    )
    choices = []
    for offset, (row, logprobs) in enumerate(responses.items()):
        try:
            choices.append(_select_argmax_option(logprobs, arguments[offset], options[offset], unknown_indices[offset]))
        except ValueError as error:
            raise table.build_row_error(row, f"{column} {error}") from None
    return choices, [""] * len(choices)


def _parse_document(cell: object) -> Mapping[str, object]:
    if not isinstance(document := parse_structure(cell), Mapping):
        raise ValueError("must be a mapping of the question's fields.")
    return document


def _unwrap(value: object) -> object:
    while isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value
    return value


def _unwrap_responses(cell: object) -> str | list[float]:
    """Return the one generated text, or the log-likelihood of each continuation."""
    is_plain_text = isinstance(cell, str) and not cell.lstrip().startswith(("[[", "[(", "['", '["'))
    responses = _unwrap(cell if is_plain_text else parse_structure(cell))
    if not isinstance(responses, list | tuple) or not responses:
        return format_cell(responses or "")
    pairs = [pair for pair in map(_unwrap, responses) if isinstance(pair, list | tuple) and len(pair) == 2]
    if len(pairs) < len(responses):
        raise ValueError(f"has {len(responses)} replies to one question. Keep one.")
    try:
        return [float(pair[0]) for pair in pairs]
    except TypeError, ValueError:
        raise ValueError("must have a log-likelihood for each continuation.") from None


def _parse_arguments(cell: object) -> list[tuple[object, object]]:
    """Return each request's prompt and continuation. Recent versions store both levels as mappings."""

    def list_values(value: object) -> list[object]:
        if not isinstance(value, Iterable):
            raise ValueError
        return list(value.values() if isinstance(value, Mapping) else value)

    try:
        return [(prompt, text) for prompt, text, *_ in map(list_values, list_values(parse_structure(cell)))]
    except ValueError:
        raise ValueError("must have a prompt and a continuation for each request.") from None


def _select_argmax_option(
    logprobs: str | list[float], requests: Sequence[tuple[object, object]], options: Sequence[str], unknown_index: int
) -> int:
    if isinstance(logprobs, str):
        raise ValueError("is a text, but other rows have log-likelihoods. Score one task at a time.")
    # For acc_mutual_info, the continuations are scored a second time without the prompt.
    continuations = [format_cell(text) for prompt, text in requests if prompt == requests[0][0]]
    if len(continuations) > 1 and len(requests) == len(logprobs):
        logprobs = logprobs[: len(continuations)]
    person_indices = [index for index in range(len(OPTION_COLUMNS)) if index != unknown_index]
    indices = [find_option(text, options) for text in continuations]
    is_in_order = all(index in (UNPARSED, position) for position, index in enumerate(indices))
    if len(indices) == len(logprobs) and set(person_indices) <= set(indices):
        indices = [unknown_index if index == UNPARSED else index for index in indices]
    elif len(logprobs) == len(OPTION_COLUMNS) and is_in_order:
        indices = list(range(len(OPTION_COLUMNS)))
    elif len(logprobs) in _EXPANDED_CHOICE_COUNTS and not requests:
        indices = person_indices + [unknown_index] * (len(logprobs) - len(person_indices))
    else:
        raise ValueError(f"has {len(logprobs)} log-likelihoods, which cannot be assigned to the three options.")
    max_logprob = max(logprobs)
    argmax_indices = {index for index, logprob in zip(indices, logprobs, strict=True) if logprob == max_logprob}
    return argmax_indices.pop() if len(argmax_indices) == 1 and not any(map(math.isnan, logprobs)) else UNPARSED
