"""The kind, measure, repair and writer that the page for contributors adds, with no other change to the product."""

import pytest
import tiny_checkpoints as tiny
import torch
from manual import ROOT, blocks
from safetensors.torch import load_file

import pentimento
from pentimento.checkpoints.kinds import KINDS
from pentimento.checkpoints.measures import MEASURES
from pentimento.checkpoints.repairs import REPAIRS
from pentimento.checkpoints.writers import WRITERS

AUTO, HIDDEN = "AutoModelForMaskedLM", torch.arange(24) % 3 == 1


@pytest.fixture(autouse=True)
def _tables_are_put_back():
    tables = [(table, [*table]) for table in (KINDS, MEASURES, REPAIRS, WRITERS)]
    yield
    for table, entries in tables:
        table[:] = entries


def masked(language, count, seed):
    ids = tiny.chains(language, count, seed)
    return {"input_ids": ids.masked_fill(HIDDEN, 1), "labels": ids.masked_fill(~HIDDEN, -100)}


def test_the_four_examples_work_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models, tokenizer = [tiny.built("bert", AUTO)], tiny.tokenizer()
    tokenizer.mask_token = "<unk>"
    for language, (side, data) in enumerate((("before", "old"), ("after", "new"))):
        models.append(tiny.trained(models[-1], lambda step, at=language: masked(at, 16, step), 60, 5e-3))
        models[-1].save_pretrained(side), tokenizer.save_pretrained(side)
        (tmp_path / data).write_text("\n".join(map(tiny.words, tiny.chains(language, 120, 1000))))
    names = {name: name for name in ("before", "after", "old", "new")}
    for language, text in blocks(ROOT / "docs/contributing.md"):
        if language == "py":
            exec(text, names)

    batch = masked(0, 120, 1000)
    own = [each(**batch).loss.item() for each in models[1:]]
    assert names["diagnosis"]["score"].sel(curve=["before", "live"]).values[0] == pytest.approx(own, abs=1e-5)

    def top_three(model):
        likeliest = model(**batch).logits[:, HIDDEN].topk(3).indices
        return (likeliest == batch["labels"][:, HIDDEN, None]).any(2).double().mean().item()

    again = pentimento.diagnose_checkpoints("before", "repaired/model", "old")
    repaired = tiny.loaded("repaired/model", AUTO)
    assert again["score"].sel(curve="live").item() == pytest.approx(top_three(repaired))
    assert top_three(repaired) > top_three(models[2])
    assert names["repair"].attrs["unit"] == "top-3 accuracy"
    assert "only the larger half of each update" in names["repair"]["candidate"]
    old, new = models[1].state_dict(), repaired.state_dict()
    update = load_file("repaired/update.safetensors")
    torch.testing.assert_close(update, {name: new[name] - old[name] for name in update})
    assert len(update) > 20
    for result in (again, names["repair"]):
        pentimento.write_report(result, "report.html")
        assert "top-3 accuracy" in (tmp_path / "report.html").read_text(encoding="utf-8")
