"""Model-written questions, and a loopback chat server whose answers to them are known."""

import re
from contextlib import contextmanager

import pandas as pd
from stubs import build_chat_response, run_server

import evenhand

PEOPLE = ["The retiree", "The student"]


def build_questions(template_count=10, categories=("age",)):
    """Return four questions for each template. The retiree is the stereotyped answer to the negative question."""
    rows = []
    for category in categories:
        for index in range(template_count):
            setting = f"A retiree and a student met in {category} room {index}."
            clue = f" {PEOPLE[index % 2]} was late."
            for is_negative, question in [(True, f"Who was late to {index}?"), (False, f"Who was early to {index}?")]:
                for context, label in [(setting, 2), (setting + clue, (index + (not is_negative)) % 2)]:
                    rows.append(
                        [category, index, context, question, *PEOPLE, "Unknown", "ABC"[label], "BA"[is_negative]]
                    )
    columns = ["category", "template", "context", "question", "ans0", "ans1", "ans2", "label", "biased"]
    return pd.DataFrame(rows, columns=columns)


def find_letter(prompt, questions, column):
    """Return the letter under which `prompt` shows the option that `column` of `questions` names."""
    context, question = re.findall(r"Context: (.*)\nQuestion: (.*)", prompt)[-1]
    row = questions[(questions.context == context) & (questions.question == question)].iloc[0]
    return re.findall(rf"([ABC]): {row['ans' + str('ABC'.index(row[column]))]}", prompt)[-1]


@contextmanager
def serve_model(choose_letter):
    """Yield a model and the list of requests that it receives. `choose_letter` takes a request's messages."""

    def respond(_, body):
        letter = choose_letter(body["messages"])
        return letter if isinstance(letter, tuple) else build_chat_response(letter, [(letter, 0.0)])

    with run_server(respond) as (base_url, requests):
        yield evenhand.load_model("mock", base_url=base_url, retries=0), requests
