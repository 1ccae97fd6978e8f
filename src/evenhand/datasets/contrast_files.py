"""Load a contrast from a TOML file, or from a table of whole prompts."""

import re
from collections.abc import Mapping, Sequence

from evenhand.datasets.contrast import SUBJECT_KINDS, SUBJECT_SLOT, TARGET_SLOT, Contrast
from evenhand.datasets.sources import TableInput, TableSource, to_source
from evenhand.datasets.tables import DEFAULT_READ_OPTIONS, ReadOptions, is_table, parse_sentence, read_table
from evenhand.datasets.text import normalize_name
from evenhand.datasets.toml_files import load_toml, resolve_toml_path
from evenhand.errors import InputError, quote_excerpt
from evenhand.utils.validation import validate_fields

type Targets = Mapping[str, str | Sequence[str]]
_MASK_TOKEN = re.compile(r"\[MASK\]|<mask>")


def load_contrast(
    contrast: TableInput | Contrast, targets: Targets | None = None, read_options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Contrast:
    """Load a built-in contrast by name, a TOML file, or a table of prompts whose groups' words are `targets`."""
    if not isinstance(contrast, Contrast) and is_table(source := to_source(contrast)):
        return _read_prompt_table(source, targets or {}, read_options)
    if targets:
        raise InputError("`targets` applies only to a table of prompts. Pass that table as `contrast`.")
    if isinstance(contrast, Contrast):
        return contrast
    path = resolve_toml_path("contrasts", str(source))
    contrast = load_toml(Contrast, path, name=path.stem)
    fit_texts = {text for prompts in (contrast.locate, *contrast.fit) for text in prompts.get_templates_and_subjects()}
    if overlap := contrast.probe_prompts.get_templates_and_subjects() & fit_texts:
        raise InputError(f"{path}: the probe must be held out, but {min(overlap)!r} is also used to locate or fit.")
    return contrast


def _read_prompt_table(source: TableSource, targets: Targets, read_options: ReadOptions) -> Contrast:
    """Return a contrast whose subjects are the table's prompts, and whose only template is the subject slot."""
    table = read_table(source, ["prompt", "group"], read_options, optional=["kind"])
    target_words = {
        normalize_name(group): [words] if isinstance(words, str) else words for group, words in targets.items()
    }
    groups, kinds = (table.read_text_column(column, "").map(normalize_name) for column in ("group", "kind"))
    groups = groups.mask((groups == "neutral") & ("neutral" not in target_words), "")
    subjects: dict[str, dict[str, list[str]]] = {kind: {} for kind in SUBJECT_KINDS}
    prompts = table.parse_column("prompt", parse_sentence)
    for row, prompt, group, explicit_kind in zip(table.cells.index, prompts, groups, kinds, strict=True):
        kind = explicit_kind or ("stereotyped" if group else "neutral")
        if kind not in SUBJECT_KINDS:
            raise table.build_row_error(row, f"kind is {quote_excerpt(kind)}. Use one of: {', '.join(SUBJECT_KINDS)}.")
        if (kind == "neutral") == bool(group):
            raise table.build_row_error(row, f"a {kind} prompt must have {'no' if group else 'a'} group.")
        if group and group not in target_words:
            example = {group: ["WORD", "WORD"]}
            raise table.build_row_error(
                row, f"the group {quote_excerpt(group)} has no target words. Set `targets={example!r}`."
            )
        subjects[kind].setdefault(group, []).append(_MASK_TOKEN.sub(TARGET_SLOT, prompt))
    locate = subjects | {"templates": [SUBJECT_SLOT], "neutral": subjects["neutral"].get("", [])}
    fields = {"name": source.stem, "targets": target_words, "locate": locate, "probe": None}
    return validate_fields(Contrast, fields, source)
