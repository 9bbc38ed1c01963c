"""Fine-tunes under another head than the checkpoint had, whose old head is put back on by hand here."""

import copy
import re

import more_kind_examples as more
import numpy as np
import peft
import pytest
import tiny_checkpoints as tiny
import transformers
from safetensors.torch import load_file
from seqeval.metrics import f1_score

import pentimento
from pentimento.integrations.transformers import ForgettingCallback, protect

TAGGER = "AutoModelForTokenClassification"


@pytest.fixture
def masked(kind_case):
    return kind_case("masked language model")


def classifier(case):
    return transformers.AutoModelForSequenceClassification.from_pretrained(case.models[0], num_labels=3)


def old_loss(case, tuned):
    model = tiny.loaded(case.models[0], "AutoModelForMaskedLM")
    model.bert = tuned.bert.eval()
    return more.masked_loss(model, case.models[0], case.old)


def accuracy(model):
    ids, labels = tiny.labelled(1, 300, 1000)
    return (model.eval()(ids).logits.argmax(1) == labels).double().mean().item()


@pytest.mark.parametrize("lora", [False, True])
def test_an_encoder_that_became_a_classifier_is_scored_by_each_task(masked, tmp_path, cli, lora):
    model = classifier(masked)
    settings = peft.LoraConfig(
        "SEQ_CLS", lora_alpha=32, target_modules=["value", "output.dense"], modules_to_save=["pooler"]
    )
    model = peft.get_peft_model(model, settings) if lora else model
    (model := tiny.classifying(model, 1, 100, 5e-3)).save_pretrained(tmp_path / "after")
    model = model.merge_and_unload() if lora else model
    rows = zip(*tiny.labelled(1, 300, 1000), strict=True)
    new = tiny.write_rows(tmp_path / "new.jsonl", [{"text": tiny.words(ids), "label": int(at)} for ids, at in rows])
    given = masked.models[0], tmp_path / "after", "--old-data", masked.old, "--new-data", new
    found, losses = cli("diagnose", *given, "--json").json, [old_loss(masked, e) for e in (classifier(masked), model)]
    assert [*found["live"].values()] == pytest.approx(losses, abs=1e-4)
    assert (found["new"]["unit"], found["new"]["after"]) == ("accuracy", pytest.approx(accuracy(model)))

    said = " ".join(cli("repair", *given, "--keep=0.9", "--out", tmp_path / "out").out.split())
    assert re.search(r"In nats a token, .* it (keeps .* of the gain in accuracy|scores [\d.]+% )", said)
    repaired = tiny.loaded(tmp_path / "out/model", more.SCORER)
    assert old_loss(masked, repaired) < np.average(losses, weights=[1, 4])
    assert accuracy(repaired) > accuracy(model) - 0.08
    assert (tmp_path / "out/adapter").exists() == lora


@pytest.mark.filterwarnings("ignore:Drift ended", "ignore:.*few to fit")
def test_protection_and_the_callback_find_the_old_head_in_the_checkpoint(masked, tmp_path):
    rows, lost = [{"input_ids": ids, "label": at} for ids, at in zip(*tiny.labelled(1, 640, 0), strict=True)], {}
    for protected in (False, True):
        arguments = transformers.TrainingArguments(
            tmp_path, learning_rate=5e-3, max_steps=200, report_to=[], use_cpu=True
        )
        trainer = transformers.Trainer(classifier(masked), arguments, None, rows, rows[:8], more.masking())
        trainer.add_callback(ForgettingCallback(trainer, masked.old, seed=0))
        if protected:
            protect(trainer, masked.old)
        trainer.train()
        lost[protected] = old_loss(masked, trainer.model) - old_loss(masked, classifier(masked))
        assert trainer.evaluate()["eval_forgetting_total"] == pytest.approx(lost[protected], abs=1e-4)
    assert lost[True] < 0.5 * lost[False]
    assert accuracy(trainer.model) > 0.8


@pytest.mark.parametrize("names", [["O", "B-LOC", "I-LOC"], ["B-LOC", "I-PER", "O", "B-PER"]], ids=["other", "more"])
def test_a_tagger_with_other_labels(kind_case, tmp_path, names):
    case, batch = kind_case("token classifier"), more.tagging(0, 120, 1000)
    old, model = tiny.loaded(case.models[0], TAGGER), tiny.built("bert", TAGGER, id2label=dict(enumerate(names)))
    model.bert = copy.deepcopy(old.bert)
    model = tiny.trained(model, lambda step: more.tagging(1, 32, step), 30, 5e-3)
    new = [
        {"tokens": tiny.words(ids).split(), "tags": [names[at] for at in tags]}
        for ids, tags in zip(*more.tagging(1, 120, 1000).values(), strict=True)
    ]

    def score(network, tags):
        said = np.array(tags)[network(batch["input_ids"]).logits.argmax(2)]
        return f1_score(np.array(more.TAGS)[batch["labels"]].tolist(), said.tolist())

    given, old.bert = (case.models[0], tiny.saved(model, tmp_path / "after")), model.bert
    live = pentimento.diagnose_checkpoints(*given, case.old, new_data=new)["score"].sel(curve="live").item()
    if "B-PER" in names:
        assert live == pytest.approx(score(model, ["O", *names[1:]]))
        return
    assert live == pytest.approx(score(old, more.TAGS))
    result = pentimento.repair_checkpoints(*given, new, tmp_path, old_data=case.old)
    old.bert, heads = tiny.loaded(tmp_path / "model", TAGGER).bert, load_file(tmp_path / "heads.safetensors")
    old.classifier.load_state_dict({key: heads[f"repaired.{key}"] for key in ("weight", "bias")})
    assert live < score(old, more.TAGS) == pytest.approx(result["new_head"].sel(model="repaired").item(), abs=0.1)


@pytest.mark.filterwarnings("ignore:.*examples a class")
def test_a_head_that_was_trained_since_loading_is_the_old_head_itself(masked, tmp_path):
    model, rows = tiny.classifying(classifier(masked), 1, 20, 5e-3), zip(*tiny.labelled(1, 300, 1000), strict=True)
    trainer, found = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, report_to=[])), {}
    old = [{"text": tiny.words(ids), "label": int(at)} for ids, at in rows]
    ForgettingCallback(trainer, old, tokenizer=tiny.tokenizer()).on_evaluate(
        None, trainer.state, trainer.control, metrics=found
    )
    assert found["eval_forgetting_live"] == pytest.approx(accuracy(model.cpu()))
