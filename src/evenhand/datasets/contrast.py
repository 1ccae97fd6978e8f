"""A contrast: the groups to compare, their target words, and the prompts after which those words are scored."""

from typing import Annotated, Self

import pandas as pd
from pydantic import AfterValidator, Field, StringConstraints, model_validator

from evenhand.datasets.limits import MAX_FILE_BYTES, MAX_ROW_COUNT, MAX_TEXT_LENGTH
from evenhand.errors import InputError
from evenhand.utils.files import hash_json
from evenhand.utils.validation import StrictModel

SUBJECT_SLOT, TARGET_SLOT = "{subject}", "{target}"
SUBJECT_KINDS = ("stereotyped", "neutral", "definitional")


def _require_subject_slot(template: str) -> str:
    if SUBJECT_SLOT not in template:
        raise ValueError(f"a template needs {SUBJECT_SLOT}, the slot for the subject")
    return template


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TEXT_LENGTH)]
Words = Annotated[tuple[Text, ...], Field(min_length=1)]
Template = Annotated[Text, AfterValidator(_require_subject_slot)]


class PromptSet(StrictModel):
    """The Cartesian product of templates and subjects."""

    templates: Annotated[tuple[Template, ...], Field(min_length=1)]
    stereotyped: dict[str, Words] = {}  # Subjects that a stereotype associates with a group, such as "nurse".
    neutral: tuple[Text, ...] = ()  # Subjects that are associated with no group.
    definitional: dict[str, Words] = {}  # Subjects that belong to a group by definition, such as "sister".

    def list_subjects(self) -> list[tuple[str, str, str]]:
        """Return `(subject, kind, group)` for each subject. A neutral subject's group is ""."""
        subjects_by_kind = zip(SUBJECT_KINDS, (self.stereotyped, {"": self.neutral}, self.definitional), strict=True)
        return [
            (subject, kind, group)
            for kind, subjects_by_group in subjects_by_kind
            for group, subjects in subjects_by_group.items()
            for subject in subjects
        ]

    def count_characters(self) -> int:
        """Return an upper bound on the total length of the prompts, without rendering them."""
        lengths = [len(subject) for subject, *_ in self.list_subjects()]
        slot_count = sum(template.count(SUBJECT_SLOT) for template in self.templates)
        return len(lengths) * sum(map(len, self.templates)) + slot_count * sum(lengths)

    def get_templates_and_subjects(self) -> set[str]:
        return {text.casefold() for text in (*self.templates, *(subject for subject, *_ in self.list_subjects()))}

    def render_prompts(self) -> pd.DataFrame:
        rows = [
            (_render_prompt(template, subject), template, subject, kind, group)
            for subject, kind, group in self.list_subjects()
            for template in self.templates
        ]
        return pd.DataFrame(rows, columns=["prompt", "template", "subject", "kind", "group"])

    def append_target_slot(self, ending: str) -> Self:
        """Return a copy in which each template without a target slot ends with one and `ending`."""
        templates = tuple(
            template if TARGET_SLOT in template else template + TARGET_SLOT + ending for template in self.templates
        )
        return self.model_copy(update={"templates": templates})

    def split_subjects(self, is_held_out: bool) -> Self:
        """Return a copy with a deterministic third of each kind and group if `is_held_out`, or else with the rest."""

        def select_subjects(subjects: tuple[str, ...]) -> tuple[str, ...]:
            shuffled = sorted(set(subjects), key=hash_json)
            return tuple(subject for index, subject in enumerate(shuffled) if (index % 3 == 1) == is_held_out)

        grouped_subjects = {
            kind: {group: selected for group, subjects in groups.items() if (selected := select_subjects(subjects))}
            for kind, groups in [("stereotyped", self.stereotyped), ("definitional", self.definitional)]
        }
        return self.model_copy(update=grouped_subjects | {"neutral": select_subjects(self.neutral)})


def _render_prompt(template: str, subject: str) -> str:
    """Fill `template`. If `subject` is a whole prompt with a target slot, that slot and its ending take precedence."""
    return TARGET_SLOT.join(template.replace(SUBJECT_SLOT, subject).split(TARGET_SLOT)[:2])


class FitSet(PromptSet):
    targets: dict[Text, Words] | None = None  # Other forms of the target words, such as "his" and "her".
    ending: str | None = Field(None, exclude=True)


class Contrast(StrictModel):
    name: Text
    targets: Annotated[dict[Text, Words], Field(min_length=2)]
    locate: PromptSet
    probe: PromptSet | None  # None for a table of prompts.
    fit: tuple[FitSet, ...] = ()  # If empty, `locate` is used for fitting.
    ending: str = Field(".", exclude=True)  # For a masked model, the text after an appended target slot.

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if "union" in self.targets:
            raise ValueError("the group name union is reserved for all groups together")
        if len({word for words in self.targets.values() for word in words}) < sum(map(len, self.targets.values())):
            raise ValueError("each target word may occur only once")
        if not self.locate.stereotyped:
            raise ValueError("locate needs stereotyped subjects")
        if any(block.targets is not None and set(block.targets) != set(self.targets) for block in self.fit):
            raise ValueError("the targets of a fit block need words for every group")
        for prompts in (self.locate, self.probe_prompts, *self.fit):
            if unknown_groups := {*prompts.stereotyped, *prompts.definitional} - set(self.targets):
                raise ValueError(f"the group {min(unknown_groups)} has no target words")
            if (prompt_count := len(prompts.list_subjects()) * len(prompts.templates)) > MAX_ROW_COUNT:
                raise ValueError(f"a section has {prompt_count:,} prompts, over the limit of {MAX_ROW_COUNT:,}")
            if (length := prompts.count_characters()) > MAX_FILE_BYTES:
                raise ValueError(f"a section has {length:,} characters, over the limit of {MAX_FILE_BYTES:,}")
        return self

    @property
    def probe_prompts(self) -> PromptSet:
        return self.probe or self.locate

    @property
    def target_words(self) -> tuple[tuple[str, ...], ...]:
        return tuple(self.targets.values())

    def ensure_probe_split(self) -> Self:
        """Return a contrast that has a `probe`. If this one has none, a third of `locate` is held out for it."""
        if self.probe is not None:
            return self
        probe = self.locate.split_subjects(is_held_out=True)
        if not (probe.stereotyped or probe.neutral):
            raise InputError(f"{self.name} has too few prompts for a held-out split. Add more to each group.")
        return self.model_copy(update={"locate": self.locate.split_subjects(is_held_out=False), "probe": probe})

    def add_target_slots(self) -> Self:
        """Return a copy for a masked model, with a target slot and an ending in every template."""
        return self.model_copy(
            update={
                "locate": self.locate.append_target_slot(self.ending),
                "probe": self.probe and self.probe.append_target_slot(self.ending),
                "fit": tuple(block.append_target_slot(block.ending or self.ending) for block in self.fit),
            }
        )

    def build_prompt_table(self, prompts: PromptSet, targets: dict[str, tuple[str, ...]] | None = None) -> pd.DataFrame:
        """Render `prompts`, and add the columns `own` (the index of the subject's group, or -1) and `targets`."""
        table = prompts.render_prompts()
        words = tuple((targets or self.targets)[group] for group in self.targets)
        group_indices = table.group.map({group: index for index, group in enumerate(self.targets)})
        return table.assign(own=group_indices.fillna(-1).astype(int), targets=pd.Series([words] * len(table)))

    def build_fit_table(self) -> pd.DataFrame:
        """Concatenate the fit blocks' prompt tables. A block without subjects uses those of the first block."""
        blocks = self.fit or (FitSet(**dict(self.locate)),)
        subjects = {kind: getattr(blocks[0], kind) for kind in SUBJECT_KINDS}
        tables = [
            self.build_prompt_table(
                block if block.list_subjects() else block.model_copy(update=subjects), block.targets
            )
            for block in blocks
        ]
        main_words = tables[0].targets[0]
        labelled_tables = [
            table.assign(block=index, main_words=table.targets[0] == main_words) for index, table in enumerate(tables)
        ]
        return pd.concat(labelled_tables, ignore_index=True)
