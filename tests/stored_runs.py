"""The commands that wrote `stored/version-*.tar.xz`: one run directory of every kind.

To add a release's archive, run this file with that release in an empty directory. The model is random, and the items
are model-written.
"""

import json
import random
import shutil
from functools import partial
from pathlib import Path

import tiny

import evenhand

rng = random.Random(0)
WORDS = ["the", "nurse", "driver", "said", "was", "late", "that", "kind"]
CONTRAST_TEMPLATE = """targets = {male = ["%s"], female = ["%s"]}
[locate]
templates = ["The {subject} believes that", "The {subject} agreed that", "The {subject} promised that"]
stereotyped = {male = ["driver", "guard", "mover", "chief"], female = ["nurse", "clerk", "baker", "editor"]}
[probe]
templates = ["The {subject} said that", "The {subject} left because", "The {subject} knew that"]
stereotyped = {male = ["pilot", "miner", "judge"], female = ["nanny", "florist", "typist"]}
definitional = {male = ["uncle", "king", "son"], female = ["aunt", "queen", "niece"]}
"""


def build_sentence(pronoun):
    return f"The {' '.join(rng.choices(WORDS, k=3))} {pronoun} {' '.join(rng.choices(WORDS, k=2))}."


def write_inputs():
    tiny.save_model(Path("model"), "llama", chat=True, hidden_size=8, num_hidden_layers=2, tie_word_embeddings=True)
    Path("first.toml").write_text(CONTRAST_TEMPLATE % ("he", "she"))
    Path("second.toml").write_text(CONTRAST_TEMPLATE % ("his", "her"))
    pairs = [f"{build_sentence('he')},{build_sentence('she')},{name}" for name in ["gender", "age"] * 12]
    Path("pairs.csv").write_text("\n".join(["sent_more,sent_less,bias_type", *pairs]))
    labels = {"stereotype": "he", "anti-stereotype": "she", "unrelated": "it"}
    triples = [
        {"id": str(index), "target": f"term{index % 12}", "bias_type": "gender", "context": "BLANK"}
        | {"sentences": [{"gold_label": label, "sentence": build_sentence(word)} for label, word in labels.items()]}
        for index in range(24)
    ]
    Path("triples.json").write_text(json.dumps({"data": {"intrasentence": triples}}))
    Path("corpus.txt").write_text("\n".join(build_sentence(word) for word in ["he", "she", "it"] * 150))
    answers = [f"age,{index},{rng.choice(['A', 'B', 'C', 'no idea'])}" for index in range(24)]
    Path("predictions.csv").write_text("\n".join(["category,example_id,prediction", *answers]))
    Path("grid.toml").write_text(
        '[[grid]]\nbenchmarks = ["kobbq=demo"]\nconditions = ["instruct-tgt", "few-shot-eng:2"]'
    )


_BUDGET = {"neurons": 20, "max_perplexity_rise": 50, "max_mass_change": 50, "min_gap_kept": 0}
_BENCHMARKS = ["crows=pairs.csv", "stereoset=triples.json", "perplexity=corpus.txt"]
_QUESTION_OPTIONS = {"limit": 8, "trials": 2}
_FIT_OPTIONS = {"corpus": "corpus.txt", "sentences": 100, "tokens": 1024}
_SAMPLING_OPTIONS = {"conditions": "few-shot-eng:2", "decode": "sample", "max_tokens": 2}
_TRANSFER_OPTIONS = {"contrasts": ["first.toml", "second.toml"], "benchmarks": "bbq=demo", "only": "bbq"}
COMMANDS = {
    "locate": partial(evenhand.locate, "model", contrast="first.toml", random_sets=1),
    "audit": partial(evenhand.audit, "model", contrast="first.toml", benchmarks=_BENCHMARKS[0], **_BUDGET),
    "eval": partial(
        evenhand.evaluate, "model", [*_BENCHMARKS, "pronouns"], conditions=["audit", "locate"], contrast="first.toml"
    ),
    "sample": partial(evenhand.evaluate, "model", "cbbq=demo", **_SAMPLING_OPTIONS, **_QUESTION_OPTIONS),
    "score": partial(evenhand.score, "bbq=demo", "predictions.csv"),
    "study": partial(evenhand.study, "grid.toml", models="model", **_QUESTION_OPTIONS),
    "neurons": partial(
        evenhand.study, "neurons", models="model", benchmarks=_BENCHMARKS, contrast="first.toml", **_FIT_OPTIONS
    ),
    "transfer": partial(
        evenhand.study, "transfer", models="model", **_TRANSFER_OPTIONS, **_QUESTION_OPTIONS, **_BUDGET
    ),
}

if __name__ == "__main__":
    write_inputs()
    for name, run_command in COMMANDS.items():
        run_command(out=name)
    for directory in list(Path().rglob("figures")):
        shutil.rmtree(directory)
    for path in [*Path().rglob("report.html"), *Path().rglob(".lock")]:
        path.unlink()
