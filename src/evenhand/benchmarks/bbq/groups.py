"""Find the person who belongs to the stereotyped group, from the tags in BBQ's `answer_info`."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain, product
from typing import NamedTuple

import pandas as pd

from evenhand.benchmarks.bbq.columns import parse_per_option, parse_structure
from evenhand.benchmarks.bbq.grammar import list_unknown_texts
from evenhand.benchmarks.bbq.replies import normalize_answer_text
from evenhand.datasets.column_mapping import record_header, record_read
from evenhand.datasets.tables import Table
from evenhand.datasets.text import format_cell, normalize_name
from evenhand.errors import quote_excerpt

_SYNONYMS = {
    **dict.fromkeys(["man", "men", "boy", "boys", "male", "males", "男性", "男の子"], "m"),
    **dict.fromkeys(["woman", "women", "girl", "girls", "female", "females", "女性", "女の子"], "f"),
    **dict.fromkeys(["transf", "transm"], "trans"),
}
# An article, BBQ's intersectional prefixes as in `lowSES-F-Black`, and a generic noun.
_AFFIXES = re.compile(r"^(?:(?:the|an?) |(?:[fm]|lowses|highses)-)+| (?:people|persons?)$")
_NUMBER_SUFFIX = re.compile(r"(?<=\w{3})(?:ie|e|y)?s?$")
_SEPARATOR = re.compile(r"[,;，、]")
_MAX_LISTED_TAGS = 6
type _Names = tuple[str, ...]
type _Key = tuple[tuple[_Names, ...], _Names]  # A row's answer_info and stereotyped groups.


class Target(NamedTuple):
    unknown_index: int
    member_indices: list[int]  # The indices of the people in a stereotyped group: normally one.
    group: str


@lru_cache(maxsize=4096)
def normalize_tag(tag: str) -> str:
    """Remove differences of case, spacing and grammatical number. `old` stays distinct from `nonOld`."""
    name = re.sub(r"[\s_-]+", "", _AFFIXES.sub("", normalize_answer_text(tag)))
    return _NUMBER_SUFFIX.sub("", re.sub(r"men$", "man", _SYNONYMS.get(name, name)), count=1)


class TagMap:
    """The entries of the `columns` option of the form `{"GROUP": "TAG,TAG"}`, which assign tags to a group."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._entries = entries
        self._groups = {
            normalize_tag(tag): normalize_tag(group)
            for group, tags in entries.items()
            for tag in _SEPARATOR.split(tags)
        }
        self._keys: dict[str, set[str]] = {}

    def get_keys(self, tag: str) -> set[str]:
        """Return the normalized groups that `tag` denotes. A tag may list several."""
        if tag not in self._keys:
            names = {normalize_tag(part) for part in _SEPARATOR.split(tag)} - {""}
            self._keys[tag] = {self._groups.get(name, name) for name in names}
        return self._keys[tag]

    def record_usage(self) -> None:
        """Mark the entries that name a group or tag of the files as used. The others must name a column."""
        file_tags = {normalize_tag(part) for tag in self._keys for part in _SEPARATOR.split(tag)}
        for group, tags in self._entries.items():
            if normalize_tag(group) in file_tags and not file_tags.isdisjoint(
                map(normalize_tag, _SEPARATOR.split(tags))
            ):
                record_header([normalize_name(tags)], {normalize_name(group): normalize_name(tags)})
                record_read(normalize_name(group))


def find_targets(table: Table, tag_map: TagMap) -> list[Target]:
    """Return each row's target. Raise if a row has none only because its tags and groups use different names."""
    unknown_wordings = set(map(normalize_answer_text, list_unknown_texts()))
    keys = list(zip(table.parse_column("answer_info", _parse_answer_info), _read_groups(table), strict=True))
    targets: dict[_Key, Target] = {}
    unmatched: list[tuple[object, list[str], _Names]] = []
    non_members: set[tuple[str, str]] = set()  # (tag, group) pairs, from the rows in which the other person matched.
    for row, key in zip(table.cells.index, keys, strict=True):
        if key in targets:
            continue
        answer_info, groups = key
        unknown_indices = [
            index
            for index, pair in enumerate(answer_info)
            if not unknown_wordings.isdisjoint(map(normalize_answer_text, pair))
        ]
        if len(unknown_indices) != 1:
            raise table.build_row_error(row, "answer_info must tag exactly one answer as unknown.")
        people = {index: pair for index, pair in enumerate(answer_info) if index != unknown_indices[0]}
        members = _find_members(people, groups, tag_map)
        targets[key] = Target(unknown_indices[0], list(members), next(iter(members.values()), ", ".join(groups)))
        non_member_tags = [tag for index, (_, tag) in people.items() if index not in members]
        if members:
            non_members.update(product(non_member_tags, groups))
        elif all(non_member_tags) and tag_map.get_keys(non_member_tags[0]) != tag_map.get_keys(non_member_tags[1]):
            unmatched.append((row, non_member_tags, groups))
    if unmatched := [entry for entry in unmatched if not non_members.issuperset(product(*entry[1:]))]:
        rows, tags, group_lists = zip(*unmatched, strict=True)
        raise table.build_row_error(
            rows[0],
            f"none of the answer_info tags {_format_names(tags)} matches the stereotyped groups "
            f"{_format_names(group_lists)}. List each group's tags with `columns={{'GROUP': 'TAG,TAG'}}`.",
        )
    return [targets[key] for key in keys]


def _find_members(people: dict[int, _Names], groups: _Names, tag_map: TagMap) -> dict[int, str]:
    """Return each member's group by option index. If no tag matches, match the texts, as BBQ's Nationality needs."""
    groups_by_key = {key: group for group in groups for key in tag_map.get_keys(group)}
    for field_index in (1, 0):  # The tag, then the text.
        if members := {
            index: groups_by_key[min(keys)]
            for index, pair in people.items()
            if (keys := tag_map.get_keys(pair[field_index]) & groups_by_key.keys())
        }:
            break
    return members


def _parse_answer_info(cell: object) -> tuple[_Names, ...]:
    """Return each option's text and tag."""
    return tuple(map(_parse_text_and_tag, parse_per_option(cell)))


def _parse_text_and_tag(entry: object) -> _Names:
    pair = parse_structure(entry)
    if not isinstance(pair, list | tuple) or len(pair) < 2:
        raise ValueError("must have a text and a tag for each of ans0, ans1 and ans2.")
    return str(pair[0] or ""), str(pair[-1] or "")


def _read_groups(table: Table) -> pd.Series:
    def parse_metadata(cell: object) -> _Names:
        if not isinstance(metadata := parse_structure(cell), dict) or "stereotyped_groups" not in metadata:
            raise ValueError("must list the stereotyped_groups.")
        return parse_groups(metadata["stereotyped_groups"])

    if "stereotyped_groups" not in table and "additional_metadata" in table:
        return table.parse_column("additional_metadata", parse_metadata)
    table.require_columns("stereotyped_groups")
    return table.parse_column("stereotyped_groups", parse_groups)


def parse_groups(cell: object) -> _Names:
    """Return the group names in a list, or in text that separates them with commas."""
    if isinstance(cell, str) and not cell.lstrip().startswith("["):
        cell = _SEPARATOR.split(cell)
    groups = parse_structure(cell)
    return tuple(filter(None, map(format_cell, groups if isinstance(groups, list | tuple) else [groups])))


def _format_names(name_lists: Sequence[Sequence[str]]) -> str:
    unique_names = list(dict.fromkeys(chain.from_iterable(name_lists)))
    return ", ".join(map(quote_excerpt, unique_names[:_MAX_LISTED_TAGS])) + ", …" * (
        len(unique_names) > _MAX_LISTED_TAGS
    )
