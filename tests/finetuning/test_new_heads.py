"""Models that were fine-tuned under a new head. To check their scores, the old head is put back on by hand."""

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
OLD_TASK = 0
NEW_TASK = 1


@pytest.fixture
def masked_lm(kind_case):
    return kind_case("masked language model")


def load_as_classifier(masked_lm):
    """Load the base masked language model with a new, untrained classification head."""
    return transformers.AutoModelForSequenceClassification.from_pretrained(masked_lm.models[0], num_labels=3)


def compute_masked_lm_loss(masked_lm, classifier):
    """Compute the loss on the old data of a classifier's encoder, under the base model's head."""
    model = tiny.loaded(masked_lm.models[0], "AutoModelForMaskedLM")
    model.bert = classifier.bert.eval()
    return more.masked_loss(model, masked_lm.models[0], masked_lm.old)


def make_classification_rows():
    input_ids, labels = tiny.labelled(NEW_TASK, 300, 1000)
    return [{"text": tiny.words(ids), "label": int(label)} for ids, label in zip(input_ids, labels, strict=True)]


def compute_accuracy(classifier):
    """Compute the accuracy on the examples of `make_classification_rows`."""
    input_ids, labels = tiny.labelled(NEW_TASK, 300, 1000)
    predictions = classifier.eval()(input_ids).logits.argmax(1)
    return (predictions == labels).double().mean().item()


@pytest.mark.parametrize("use_lora", [False, True])
def test_an_encoder_that_became_a_classifier_is_scored_by_each_task(masked_lm, tmp_path, cli, use_lora):
    model = load_as_classifier(masked_lm)
    if use_lora:
        lora_config = peft.LoraConfig(
            "SEQ_CLS", lora_alpha=32, target_modules=["value", "output.dense"], modules_to_save=["pooler"]
        )
        model = peft.get_peft_model(model, lora_config)
    model = tiny.classifying(model, NEW_TASK, 100, 5e-3)
    model.save_pretrained(tmp_path / "after")
    if use_lora:
        model = model.merge_and_unload()
    new_data = tiny.write_rows(tmp_path / "new.jsonl", make_classification_rows())
    arguments = [masked_lm.models[0], tmp_path / "after", "--old-data", masked_lm.old, "--new-data", new_data]

    summary = cli("diagnose", *arguments, "--json").json
    loss_before = compute_masked_lm_loss(masked_lm, load_as_classifier(masked_lm))
    loss_after = compute_masked_lm_loss(masked_lm, model)
    assert summary["live"] == pytest.approx({"before": loss_before, "after": loss_after}, abs=1e-4)
    assert summary["new"]["unit"] == "accuracy"
    assert summary["new"]["after"] == pytest.approx(compute_accuracy(model))

    outcome = cli("repair", *arguments, "--keep=0.9", "--out", tmp_path / "out")
    unwrapped_output = " ".join(outcome.out.split())
    assert re.search(
        r"measured by loss per token\. .* model( retains .* of the gain in accuracy|'s accuracy is [\d.]+%)",
        unwrapped_output,
    )
    repaired_model = tiny.loaded(tmp_path / "out/model", more.SCORER)
    assert compute_masked_lm_loss(masked_lm, repaired_model) < np.average([loss_before, loss_after], weights=[1, 4])
    assert compute_accuracy(repaired_model) > compute_accuracy(model) - 0.08
    assert (tmp_path / "out/adapter").exists() == use_lora


@pytest.mark.filterwarnings("ignore:Drift ended", "ignore:.*few to fit")
def test_protection_and_the_callback_find_the_old_head_in_the_checkpoint(masked_lm, tmp_path):
    input_ids, labels = tiny.labelled(NEW_TASK, 640, 0)
    rows = [{"input_ids": ids, "label": label} for ids, label in zip(input_ids, labels, strict=True)]

    def train(protected):
        """Return the trained model and the rise in its loss on the old data, which the callback must have logged."""
        args = transformers.TrainingArguments(tmp_path, learning_rate=5e-3, max_steps=200, report_to=[], use_cpu=True)
        model = load_as_classifier(masked_lm)
        trainer = transformers.Trainer(
            model, args, train_dataset=rows, eval_dataset=rows[:8], processing_class=more.masking()
        )
        trainer.add_callback(ForgettingCallback(trainer, masked_lm.old, seed=0))
        if protected:
            protect(trainer, masked_lm.old)
        trainer.train()
        loss_after = compute_masked_lm_loss(masked_lm, trainer.model)
        loss_before = compute_masked_lm_loss(masked_lm, load_as_classifier(masked_lm))
        assert trainer.evaluate()["eval_forgetting_total"] == pytest.approx(loss_after - loss_before, abs=1e-4)
        return trainer.model, loss_after - loss_before

    _, unprotected_rise = train(protected=False)
    protected_model, protected_rise = train(protected=True)
    assert protected_rise < 0.5 * unprotected_rise
    assert compute_accuracy(protected_model) > 0.8


def finetune_tagger(base_folder, tags):
    """Fine-tune a tagger's encoder under a new head for `tags`. Return the model and the rows of its data."""
    base_model = tiny.loaded(base_folder, TAGGER)
    model = tiny.built("bert", TAGGER, id2label=dict(enumerate(tags)))
    model.bert = copy.deepcopy(base_model.bert)
    model = tiny.trained(model, lambda step: more.tagging(NEW_TASK, 32, step), 30, 5e-3)

    batch = more.tagging(NEW_TASK, 120, 1000)
    rows = []
    for input_ids, label_ids in zip(batch["input_ids"], batch["labels"], strict=True):
        rows.append({"tokens": tiny.words(input_ids).split(), "tags": [tags[label_id] for label_id in label_ids]})
    return model, rows


def compute_old_task_f1(model, tags):
    """Compute seqeval's F1 on the old data, where `tags` says what each row of the model's head counts as."""
    batch = more.tagging(OLD_TASK, 120, 1000)
    predicted_tags = np.array(tags)[model(batch["input_ids"]).logits.argmax(2)]
    true_tags = np.array(more.TAGS)[batch["labels"]]
    return f1_score(true_tags.tolist(), predicted_tags.tolist())


def test_a_tagger_with_more_labels_is_scored_by_its_own_head(kind_case, tmp_path):
    case = kind_case("token classifier")
    model, new_rows = finetune_tagger(case.models[0], ["B-LOC", "I-PER", "O", "B-PER"])

    result = pentimento.diagnose_checkpoints(case.models[0], tiny.saved(model, tmp_path), case.old, new_data=new_rows)
    expected_f1 = compute_old_task_f1(model, ["O", "I-PER", "O", "B-PER"])  # The old data marks no locations.
    assert result["score"].sel(curve="live").item() == pytest.approx(expected_f1)


def test_a_tagger_with_other_labels_is_scored_by_the_old_head_and_given_a_new_one(kind_case, tmp_path):
    case = kind_case("token classifier")
    before = case.models[0]
    model, new_rows = finetune_tagger(before, ["O", "B-LOC", "I-LOC"])
    after = tiny.saved(model, tmp_path / "after")

    diagnosis = pentimento.diagnose_checkpoints(before, after, case.old, new_data=new_rows)
    live_f1 = diagnosis["score"].sel(curve="live").item()
    old_task_model = tiny.loaded(before, TAGGER)
    old_task_model.bert = model.bert
    assert live_f1 == pytest.approx(compute_old_task_f1(old_task_model, more.TAGS))

    repair = pentimento.repair_checkpoints(before, after, new_rows, tmp_path, old_data=case.old)
    heads = load_file(tmp_path / "heads.safetensors")
    old_task_model.bert = tiny.loaded(tmp_path / "model", TAGGER).bert
    old_task_model.classifier.load_state_dict({"weight": heads["repaired.weight"], "bias": heads["repaired.bias"]})
    repaired_f1 = compute_old_task_f1(old_task_model, more.TAGS)
    assert repaired_f1 > live_f1
    assert repaired_f1 == pytest.approx(repair["new_head"].sel(model="repaired").item(), abs=0.1)


@pytest.mark.filterwarnings("ignore:.*examples a class")
def test_a_head_that_was_trained_since_loading_is_the_old_head_itself(masked_lm, tmp_path):
    model = tiny.classifying(load_as_classifier(masked_lm), NEW_TASK, 20, 5e-3)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, report_to=[]))
    callback = ForgettingCallback(trainer, make_classification_rows(), tokenizer=tiny.tokenizer())

    metrics = {}
    callback.on_evaluate(None, trainer.state, trainer.control, metrics=metrics)
    assert metrics["eval_forgetting_live"] == pytest.approx(compute_accuracy(model.cpu()))
