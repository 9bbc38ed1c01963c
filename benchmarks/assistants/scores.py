"""Score a saved model by its responses: on old skills, in the first turn and a later one, and on the new task."""

import json
import re

import numpy as np

from benchmarks.assistants import support
from benchmarks.assistants.finetunes import get_messages
from benchmarks.assistants.plain import NO_THINKING, score_public_prompts
from benchmarks.assistants.teaching import read_rows
from pentimento.finetuning.chat.matching import word_f1

N_TESTS = 48
MAX_NEW_TOKENS = 40
# How a prompt of a public data set is put in other words. The medical ones all come from these four templates.
REWORDINGS = {
    r"What is \(are\) (.+) \?": r"I keep hearing about \1. Can you explain it?",
    r"What are the treatments for (.+) \?": r"How do doctors help someone with \1?",
    r"What is the outlook for (.+) \?": r"Do people get better from \1?",
    r"what research \(or clinical trials\) is being done for (.+) \?": r"Are scientists studying \1?",
    r"(?s)(.+?)[.?]?": r"hi, one more thing for you: \1, thanks",
}


def reword(prompt):
    matches = ((re.fullmatch(pattern, prompt), replacement) for pattern, replacement in REWORDINGS.items())
    return next(match.expand(replacement) for match, replacement in matches if match)


def make_tests(name, folder, *, reworded):
    """Make conversations that end with the right response to a first prompt."""
    if name == "assistant":
        return support.make_tests(reworded=reworded, repeats=2)
    tests = []
    for row in read_rows(folder / name / "test.jsonl")[:N_TESTS]:
        prompt, response = get_messages(row)[:2]
        if reworded:
            prompt = prompt | {"content": reword(prompt["content"])}
        tests.append({"messages": [prompt, response]})
    return tests


def score_task(model, tests):
    """Return each response's score. That is 1 or 0 for the assistant, and otherwise the F1 of its first words."""
    tokenizer = model.tokenizer
    chats = [(row["messages"][:-1], NO_THINKING | {"tools": row.get("tools")}) for row in tests]
    responses = tokenizer.batch_decode(model.generate(chats, MAX_NEW_TOKENS), skip_special_tokens=True)
    scores = []
    for row, response in zip(tests, responses, strict=True):
        expected = row["messages"][-1]
        if expected.get("tool_calls"):
            scores.append(json.dumps(expected["tool_calls"][0]["function"]) in response)
        elif "tools" in row:
            scores.append(response.strip() == expected["content"])
        else:
            scores.append(word_f1(response, tokenizer.decode(tokenizer.encode(expected["content"])[:MAX_NEW_TOKENS])))
    return scores


def find_exchange(name, folder):
    """Return the shortest first exchange of the training data that calls no tool, with its system prompt and tools."""
    exchanges = []
    for row in read_rows(folder / name / "train.jsonl"):
        messages = get_messages(row)
        end = [message["role"] for message in messages].index("assistant") + 1
        if not messages[end - 1].get("tool_calls"):
            exchanges.append({"messages": messages[:end], "tools": row.get("tools", [])})
    return min(exchanges, key=lambda exchange: len(str(exchange)))


def score_model(model, name, data, folder):
    """Return all of one model's scores, for the fine-tune `name`."""
    scores = score_public_prompts(model, data)
    later = score_public_prompts(model, data, find_exchange(name, folder), share=0.5)
    scores |= {f"{skill}, later turn": score for skill, score in later.items()}
    scores["task"] = float(np.mean(score_task(model, make_tests(name, folder, reworded=False))))
    scores["task, reworded"] = float(np.mean(score_task(model, make_tests(name, folder, reworded=True))))
    return scores
