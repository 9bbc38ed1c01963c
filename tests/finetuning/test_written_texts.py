"""What encoder-decoders write, held against plain `generate`, sacreBLEU and JiWER."""

import jiwer
import more_kind_examples as more
import numpy as np
import pandas as pd
import peft
import pytest
import sacrebleu
import tiny_checkpoints as tiny
import transformers
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

import pentimento
from pentimento.common.resampling import independent_mean
from pentimento.finetuning.metrics.texts import TargetText
from pentimento.finetuning.tasks.speech import WORD_ERROR_RATE

AUTO = "AutoModelForSeq2SeqLM"


def texts(model, batch):
    """What it writes, and what is wanted."""
    ids = transformers.GenerationMixin.generate(model, next(iter(batch.values())), max_length=2 * 3 + 8)[:, 1:]
    return (
        [each.partition("<end>")[0].strip() for each in more.ending().batch_decode(e)] for e in (ids, batch["labels"])
    )


def chrf(model, task):
    said, wanted = texts(model, more.translating(task, 120, 1000))
    return sacrebleu.corpus_chrf(said, [wanted]).score / 100


def test_chrf_is_sacrebleus_and_the_texts_can_be_read(kind_case, tmp_path):
    case = kind_case("encoder-decoder")
    own = [[chrf(tiny.loaded(each, AUTO), task) for task in (0, 1)] for each in case.models]
    np.testing.assert_allclose(case.result["text_score"], own)
    pentimento.write_report(case.result, tmp_path / "report.html")
    assert f"chrF went from {own[0][0]:.1%} to {own[1][0]:.1%}, which is worse" in (tmp_path / "report.html").read_text(
        "utf-8"
    )
    assert len(pentimento.tables(case.result)["texts"]) == 240


def test_the_word_error_rate_is_jiwers(kind_case):
    case, normal = kind_case("speech-to-text model"), EnglishTextNormalizer({})
    found = (texts(tiny.loaded(each, "AutoModelForSpeechSeq2Seq"), more.hearing(0, 48, 1000)) for each in case.models)
    np.testing.assert_allclose(
        case.result["text_score"][:, 0], [jiwer.wer([*map(normal, b)], [*map(normal, a)]) for a, b in found]
    )


def test_words_are_compared_as_whisper_does_and_the_interval_is_a_binomials():
    assert (
        WORD_ERROR_RATE.compute_pseudo_values(
            ["Seven.", "it's 20"] * 2, [TargetText("7", 0, True), TargetText("it is twenty", 0, True)] * 2
        ).mean()
        == 0
    )
    draws = np.random.default_rng(0).choice(["yes", "no"], (40, 200), p=[0.7, 0.3])
    errors = [
        independent_mean(WORD_ERROR_RATE.compute_pseudo_values(each, [TargetText("yes", 0)] * 200)).error
        for each in draws
    ]
    assert np.mean(errors) == pytest.approx((0.21 / 200) ** 0.5, rel=0.1)


def test_barts_bias_on_its_logits_counts_and_its_adapter_is_repaired(tmp_path, cli):
    score = more.encoder_decoder(tmp_path, "bart")
    base = tiny.loaded(tmp_path / "before", AUTO)
    lora = peft.get_peft_model(base, peft.LoraConfig("SEQ_2_SEQ_LM", lora_alpha=32, target_modules="all-linear"))
    tiny.trained(lora, lambda step: more.translating(1, 32, step), 30, 1e-2).save_pretrained(tmp_path / "lora")
    given = tmp_path / "before", tmp_path / "lora", "--old-data", tmp_path / "old.jsonl"
    found = cli("diagnose", *given, "--json").json
    assert found["live"]["before"] == pytest.approx(score(tmp_path / "before", 0), abs=1e-4)
    assert {"encoder block 1", "decoder block 0"} <= found["blocks"].keys()
    found = cli("repair", *given, "--new-data", tmp_path / "new.jsonl", "--out", tmp_path / "out", "--json").json
    repaired = peft.PeftModel.from_pretrained(tiny.loaded(tmp_path / "before", AUTO), tmp_path / "out/adapter")
    loss = repaired(**more.translating(0, 120, 1000)).loss.item()
    assert loss == pytest.approx(score(tmp_path / "out/model", 0), abs=1e-3)
    assert loss < found["final"]["old"]["after"]
    written = pd.read_csv(tmp_path / "out/texts.csv", keep_default_na=False).query("data == 'old.jsonl'")
    own = sacrebleu.corpus_chrf(written["repaired"].tolist(), [written["wanted"].tolist()]).score / 100
    assert found["texts"]["records"][0]["repaired"] == pytest.approx(own)
