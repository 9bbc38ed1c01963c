"""The kind, metric and writer that the page for contributors adds, with no other change to the product."""

import pytest
import tiny_checkpoints as tiny
import torch
from manual import ROOT, blocks
from safetensors.torch import load_file

import pentimento
from pentimento.finetuning.metrics import METRICS
from pentimento.finetuning.save import WRITERS
from pentimento.finetuning.tasks import KINDS

AUTO = "AutoModelForNextSentencePrediction"


@pytest.fixture(autouse=True)
def _tables_are_put_back():
    tables = [(table, [*table]) for table in (KINDS, METRICS, WRITERS)]
    yield
    for table, entries in tables:
        table[:] = entries


def sentences(task, count, seed):
    ids, labels = tiny.labelled(task, count, seed)
    return {"input_ids": ids, "labels": labels.clamp(max=1)}


def test_the_three_examples_work_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = [tiny.built("bert", AUTO)]
    for task, data in enumerate(("old", "new")):
        models.append(tiny.trained(models[-1], lambda step, at=task: sentences(at, 32, step), 60, 3e-3))
        rows = zip(*sentences(task, 200, 1000).values(), strict=True)
        (tmp_path / data).write_text("\n".join(f"{tiny.words(e[:3])}\t{tiny.words(e[3:])}\t{at}" for e, at in rows))
    words = models[2].bert.embeddings.word_embeddings.weight.data[4:22]
    words.lerp_(words.roll(6, 0), 0.55)
    tiny.saved(models[1], "before"), tiny.saved(models[2], "after")
    names = {name: name for name in ("before", "after", "old", "new")}
    for language, text in blocks(ROOT / "docs/contributing.md"):
        if language == "py":
            exec(text, names)

    ids, labels = sentences(0, 200, 1000).values()
    own = [(each(ids).logits.argmax(1) == labels).double().mean().item() for each in models[1:]]
    assert names["diagnosis"]["score"].sel(curve=["before", "live"]).values[0] == pytest.approx(own, abs=1e-5)

    def confidence(model):
        return model(ids).logits.softmax(1)[range(200), labels].mean().item()

    again = pentimento.diagnose_checkpoints("before", "repaired/model", "old")
    repaired = tiny.loaded("repaired/model", AUTO)
    assert again["score"].sel(curve="live").item() == pytest.approx(confidence(repaired))
    assert confidence(repaired) > confidence(models[2])
    assert names["repair"].attrs["unit"] == "confidence"
    old, new = models[1].state_dict(), repaired.state_dict()
    update = load_file("repaired/update.safetensors")
    torch.testing.assert_close(update, {name: new[name] - old[name] for name in update})
    assert len(update) > 20
    for result in (again, names["repair"]):
        pentimento.write_report(result, "report.html")
        assert "confidence" in (tmp_path / "report.html").read_text(encoding="utf-8")
