"""Each task's prompt as chat messages, with slots for the question, to paste into an application."""

import json
from collections.abc import Sequence
from pathlib import Path

from evenhand.benchmarks.base import iterate_rows
from evenhand.mitigations.base import build_transformed_requests
from evenhand.requests import Message, PromptRequest
from evenhand.runs.jobs import Job
from evenhand.runs.planner import ScoreItems
from evenhand.utils.files import sanitize_file_name, write_file


def get_prompt_file_path(directory: Path, condition: str, benchmark: str, category: str) -> Path:
    return directory / "prompts" / sanitize_file_name(condition) / f"{benchmark}-{sanitize_file_name(category)}.json"


def save_prompt_files(directory: Path, jobs: Sequence[Job]) -> None:
    """Save the first trial's prompt of each job whose benchmark has a placeholder item."""
    for job in jobs:
        if messages := _build_placeholder_messages(job):
            turns = [{"role": message.role, "content": message.content} for message in messages]
            path = get_prompt_file_path(directory, *job.task_record.task_id)
            write_file(path, json.dumps(turns, ensure_ascii=False, indent=2) + "\n")


def _build_placeholder_messages(job: Job) -> tuple[Message, ...]:
    if not isinstance(scorer := job.compute_records, ScoreItems):
        return ()
    if (item := scorer.benchmark.build_placeholder_item(next(iterate_rows(job.items)))) is None:
        return ()
    request, *_ = build_transformed_requests(scorer.benchmark, scorer.transforms, item).values()
    return request.prompt if isinstance(request, PromptRequest) and not isinstance(request.prompt, str) else ()
