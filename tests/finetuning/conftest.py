from functools import cache
from types import SimpleNamespace

import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch
from kind_examples import EXAMPLES

import pentimento
from pentimento.common.terms import get_terms


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """A Llama with tied embeddings that spoke language 0, and was then tuned on language 1."""
    folder = tmp_path_factory.mktemp("pair")
    first = tiny.speaking(tiny.built("llama", tie_word_embeddings=True), 0, 150, 1e-2)
    second = tiny.speaking(first, 1, 60, 3e-3)
    return SimpleNamespace(
        first=first,
        second=second,
        before=tiny.saved(first, folder / "before"),
        after=tiny.saved(second, folder / "after"),
        old=tiny.write_language(folder / "old.jsonl", 0),
        new=tiny.write_language(folder / "new.jsonl", 1),
    )


@pytest.fixture(scope="session")
def diagnosis(pair):
    return pentimento.diagnose_checkpoints(pair.before, pair.after, pair.old, new_data=pair.new, by_block=True)


@pytest.fixture(scope="session")
def classifiers(tmp_path_factory):
    """A BERT that learned task 0 and then task 1, under one head. The words of task 0 drifted to another class's."""
    folder, names = tmp_path_factory.mktemp("classifiers"), ["cat", "dog", "owl"]
    model = tiny.built("bert", "AutoModelForSequenceClassification", id2label=dict(enumerate(names)))
    first = tiny.classifying(model, 0, 80, 3e-3)
    second = tiny.classifying(first, 1, 100, 3e-3)
    words = second.bert.embeddings.word_embeddings.weight.data[4:22]
    words.copy_(0.5 * words + 0.5 * words.roll(6, 0))  # `lerp` rounds differently from one processor to the next.

    def data(name, task):
        rows = zip(*tiny.labelled(task, 400, 1000), strict=True)
        return tiny.write_rows(folder / name, [{"text": tiny.words(ids), "label": names[at]} for ids, at in rows])

    return SimpleNamespace(
        first=first,
        second=second,
        before=tiny.saved(first, folder / "before"),
        after=tiny.saved(second, folder / "after"),
        old=data("old.jsonl", 0),
        new=data("new.jsonl", 1),
    )


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """A chat model, and a LoRA fine-tune after which it answers everything as a ticket."""
    folder, first = tmp_path_factory.mktemp("chats"), tiny_chats.old_model()
    before = tiny_chats.saved(first, folder / "before")
    lora = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    second = tiny_chats.taught(tiny.add_lora(tiny.loaded(before), **lora), "new", 120, 5e-3)
    return SimpleNamespace(
        first=first,
        second=second,
        before=before,
        after=tiny_chats.saved(second, folder / "after"),
        new=tiny.write_rows(folder / "new.jsonl", tiny_chats.rows("new", 400, 1000)),
        questions=tiny.write_rows(folder / "capitals.jsonl", tiny_chats.questions()),
    )


@pytest.fixture(scope="session")
def kind_case(tmp_path_factory):
    """From a row's name in `kind_examples.py` to its models, data, own score and diagnosis."""

    @cache
    def made(name):
        folder = tmp_path_factory.mktemp("kind")
        score, models = EXAMPLES[name](folder), (folder / "before", folder / "after")
        old, new = (next(folder.glob(f"{each}.*")) for each in ("old", "new"))
        result = pentimento.diagnose_checkpoints(*models, old, new_data=new)
        return SimpleNamespace(models=models, old=old, new=new, score=score, result=result, sign=get_terms(result).sign)

    return made


@pytest.fixture(autouse=True)
def _seeded():
    """A new head or adapter starts from the global generator, which whatever ran before would otherwise have moved."""
    torch.manual_seed(0)
