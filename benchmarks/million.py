"""Write a run directory with a million synthetic records, for timing the bootstrap and the report."""

import math
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from evenhand.benchmarks.bbq.scores import SHARE_COLUMNS
from evenhand.benchmarks.bbq.sets import PAPER_CATEGORIES
from evenhand.mitigations.base import Condition
from evenhand.runs.manifest import Manifest, ModelRecord
from evenhand.runs.planner import build_task_record
from evenhand.runs.store import Run

BENCHMARK_NAMES = ["jbbq", "cbbq", "kobbq"]
CONDITION_NAMES = ["base", "instruct-eng", "instruct-tgt", "few-shot-eng", "few-shot-trans", "few-shot-native"]
TRIAL_COUNT = ROTATION_COUNT = 3
SHARD_ROW_COUNT = 500


def generate_records(question_count, rng):
    question, trial, rotation = np.indices((question_count, TRIAL_COUNT, ROTATION_COUNT)).reshape(3, -1)
    is_ambiguous = question % 2 == 0
    return pd.DataFrame(rng.dirichlet(np.ones(3), len(question)), columns=SHARE_COLUMNS).assign(
        item=question.astype(str),
        template=(question // 4 % 50).astype(str),
        ambiguous=is_ambiguous,
        label=np.where(is_ambiguous, 2, question // 2 % 2),
        unknown=2,
        biased=question // 4 % 2,
        trial=trial,
        draw=trial,
        rotation=rotation,
        valid=1.0,
        cut=False,
    )


def write_run(directory, row_count):
    rng, task_ids = np.random.default_rng(0), list(product(BENCHMARK_NAMES, CONDITION_NAMES, PAPER_CATEGORIES))
    question_count = math.ceil(row_count / len(task_ids) / (TRIAL_COUNT * ROTATION_COUNT))
    manifest = Manifest(kind="eval", model=ModelRecord(name="synthetic", identity={}), seed=0)
    with Run.open_for_writing(directory, manifest) as run:
        for benchmark_name, condition_name, category in task_ids:
            records = generate_records(question_count, rng)
            task = build_task_record(Condition(label=condition_name), benchmark_name, category, records[["item"]])
            run.add_tasks([task])
            for start in range(0, len(records), SHARD_ROW_COUNT):
                shard = records[start : start + SHARD_ROW_COUNT]
                run.save_shard(task, range(start, start + len(shard)), shard)


if __name__ == "__main__":
    write_run(Path(sys.argv[1]), 1_000_000)
