"""The texts of encoder-decoders and of Whisper, compared with plain `generate` on one row at a time."""

import io
import json
import shutil
import sys

import more_kind_examples as more
import numpy as np
import pytest
import sentencepiece
import tiny_checkpoints as tiny
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformers.models.whisper.tokenization_whisper import LANGUAGES

import pentimento
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.distill.texts import GeneratedTexts
from pentimento.finetuning.pair import CheckpointPair, Job

SEQ2SEQ = "AutoModelForSeq2SeqLM"
SPEECH = "AutoModelForSpeechSeq2Seq"
LETTERS = "abcdefghijklmnopqrstuvwx"

# The fewest rows that a data set may have, and how many of them are compared.
N_ROWS = 24
N_COMPARED = 4

# More than the room that the short references need, so that each config's own limit applies.
MAX_LENGTH = 22

# Each family's codes for English, German and French.
CODES = {
    "mbart": ("en_XX", "de_DE", "fr_XX"),
    "mbart50": ("en_XX", "de_DE", "fr_XX"),
    "nllb": ("eng_Latn", "deu_Latn", "fra_Latn"),
    "m2m_100": ("en", "de", "fr"),
}

LAYER_SIZES = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "init_std": 0.5,  # With weights this large, a model that is not trained writes a different text for each input.
}


def make_tokenizer(family, folder):
    """Make a tokenizer of single letters. One that marks languages is set to translate English into German."""
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *LETTERS]
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    scored_pieces = [(piece, -1.0) for piece in pieces]
    languages = dict(zip(("src_lang", "tgt_lang"), CODES.get(family, ()), strict=False))
    if family == "t5":
        return transformers.T5Tokenizer(scored_pieces, extra_ids=0)
    if family == "bart":
        return transformers.RobertaTokenizer(vocab, [])
    if family == "mbart":
        return transformers.MBartTokenizer(scored_pieces, **languages)
    if family == "mbart50":
        return transformers.MBart50Tokenizer(scored_pieces, **languages)
    if family == "nllb":
        return transformers.NllbTokenizer(vocab, [], extra_special_tokens=list(CODES[family]), **languages)

    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([LETTERS]), model_writer=model_file, vocab_size=28, model_type="char", minloglevel=2
    )
    (folder / "letters.spm").write_bytes(model_file.getvalue())
    if family == "marian":
        vocab |= {">>deu<<": len(vocab), ">>fra<<": len(vocab) + 1}
    (folder / "letters.json").write_text(json.dumps(vocab))
    spm_file = str(folder / "letters.spm")
    vocab_file = str(folder / "letters.json")
    if family == "marian":
        return transformers.MarianTokenizer(spm_file, spm_file, vocab_file)
    tokenizer = transformers.M2M100Tokenizer(vocab_file, spm_file, **languages)
    tokenizer.add_special_tokens({"extra_special_tokens": list(tokenizer.lang_token_to_id)})  # As it is published.
    return tokenizer


def save_translator(family, folder):
    tokenizer = make_tokenizer(family, folder)
    model_type = {"mbart50": "mbart", "nllb": "m2m_100"}.get(family, family)
    settings = dict(LAYER_SIZES)
    if family == "t5":
        settings = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 4.0}
    if family != "mbart":  # The first mBART's config names no start token.
        settings["decoder_start_token_id"] = 1 if family in ("t5", "marian") else 2
    token_ids = [*tokenizer.get_vocab().values(), *getattr(tokenizer, "lang_code_to_id", {}).values()]
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=max(token_ids) + 1, pad_token_id=1, eos_token_id=2, **settings
    )
    model = tiny.from_config(config, SEQ2SEQ)
    for code, token_id in getattr(tokenizer, "lang_code_to_id", {}).items():
        if code not in CODES[family]:  # Otherwise it writes little but these, which are not decoded.
            model.get_output_embeddings().weight.data[token_id] = 0
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return folder / "model"


def save_whisper(folder):
    """Save a multilingual Whisper that writes only printable characters."""
    tasks = ["translate", "transcribe"]
    names = ["startoftranscript", *list(LANGUAGES)[:-1], *tasks, "startoflm", "startofprev", "nospeech", "notimestamps"]
    markers = [f"<|{name}|>" for name in names]
    vocab = {
        token: token_id for token_id, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>", *markers])
    }
    end_token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), vocab["<|endoftext|>"])
    token_ids = end_token_ids | {"decoder_start_token_id": vocab["<|startoftranscript|>"]}
    config = transformers.WhisperConfig(
        vocab_size=51_865, num_mel_bins=48, max_source_positions=8, max_target_positions=48, **token_ids, **LAYER_SIZES
    )
    model = tiny.from_config(config, SPEECH)
    embeddings = model.get_output_embeddings().weight.data
    embeddings[94:256] = 0
    embeddings[len(vocab) :] = 0
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        no_timestamps_token_id=vocab["<|notimestamps|>"],
        lang_to_id={f"<|{code}|>": vocab[f"<|{code}|>"] for code in ("en", "de", "fr")},
        task_to_id={task: vocab[f"<|{task}|>"] for task in tasks},
        **token_ids,
    )
    model.save_pretrained(folder)
    transformers.WhisperTokenizer(vocab, [], extra_special_tokens=markers, language="en").save_pretrained(folder)
    transformers.WhisperFeatureExtractor(**more.EXTRACTOR).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Return a function that gives a folder with a family's model, under a generation config with some settings."""
    folders = {}

    def save(family, **settings):
        if family not in folders:
            folder = tmp_path_factory.mktemp(family)
            folders[family] = save_whisper(folder) if family == "whisper" else save_translator(family, folder)
        copy = shutil.copytree(folders[family], tmp_path_factory.mktemp(family) / "model")
        return edit_generation_config(copy, **{"max_length": MAX_LENGTH} | settings)

    return save


def edit_generation_config(folder, **settings):
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings | {"_from_model_config": False}))
    return folder


def make_rows(**cells):
    """Make rows with sources of several lengths. Each has a target of its own, by which it is recognised."""
    rng = np.random.default_rng(0)
    sources = ["".join(rng.choice(list(LETTERS), rng.integers(3, 12))) for _ in range(N_ROWS)]
    return [{"source": source, "target": target, **cells} for source, target in zip(sources, LETTERS, strict=True)]


def make_clips(**cells):
    waveforms, _ = more.tones(0, N_ROWS, 0)
    clips = [{"array": waveform[:600].tolist(), "sampling_rate": 800} for waveform in waveforms]
    return [{"audio": clip, "text": text, **cells} for clip, text in zip(clips, LETTERS, strict=True)]


def start_job(before, after, rows, tmp_path):
    pair = CheckpointPair.find(before, after, "cpu")
    data_config = pair.kind.make_data_config(list(pair.configs), seed=0)
    (corpus,) = pair.read_data("before", {"data": rows}, data_config)
    job = Job(pair, [corpus.select(range(N_COMPARED))], [], data_config, DiskCache(tmp_path / "cache"), None)
    job, _ = job.fill_labels(lambda: pair.load_predictor("before", corpus.make_trial_batch()))
    return job


def write_texts(before, after, rows, tmp_path):
    """Return a few of the rows, and the texts on which the fine-tuned model is scored for them."""
    job = start_job(before, after, rows, tmp_path)
    (corpus,) = job.old_data
    predictor = job.pair.load_predictor("after", corpus.make_trial_batch())
    texts = GeneratedTexts.create(job, [corpus], [])
    texts.generate("after", lambda: predictor)
    return [rows[LETTERS.index(example.origin.text)] for example in corpus.examples], texts.texts["after"][0]


def generate(folder, rows, make_arguments=lambda row: {}):
    """Generate a text for each row as a user would, with the arguments that `make_arguments` gives for it."""
    is_speech = "audio" in rows[0]
    model = tiny.loaded(folder, SPEECH if is_speech else SEQ2SEQ)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = []
    for row in rows:
        if is_speech:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
            inputs = extractor(row["audio"]["array"], sampling_rate=800, return_tensors="pt")
        else:
            inputs = tokenizer(row["source"], return_tensors="pt")
        outputs = model.generate(**inputs, do_sample=False, **make_arguments(row))
        sequences = outputs if isinstance(outputs, torch.Tensor) else outputs["sequences"]
        texts.append(tokenizer.decode(sequences[0], skip_special_tokens=True).strip())
    assert any(texts)
    return texts


def find_language_id(folder, code):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return getattr(tokenizer, "get_lang_id", tokenizer.convert_tokens_to_ids)(code)


def get_language_field(family):
    return "decoder_start_token_id" if family == "mbart" else "forced_bos_token_id"


BEAMS = {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2, "min_length": 6, "num_return_sequences": 2}
PENALTIES = {"repetition_penalty": 1.5, "suppress_tokens": [7, 9, 11], "bad_words_ids": [[12], [13, 14]]}
SAMPLING = {"do_sample": True, "temperature": 3.0, "return_dict_in_generate": True, "max_new_tokens": 25}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("t5", {}),
        ("t5", BEAMS),
        ("t5", PENALTIES),
        ("bart", {}),
        ("bart", BEAMS | {"forced_bos_token_id": 0, "forced_eos_token_id": 2}),
        ("bart", {"forced_bos_token_id": 8, "begin_suppress_tokens": [5, 6]}),
        ("bart", {"encoder_no_repeat_ngram_size": 1, "encoder_repetition_penalty": 1.5}),
        ("marian", BEAMS | {"bad_words_ids": [[1]], "renormalize_logits": True}),
        ("marian", SAMPLING),
    ],
)
def test_texts_follow_the_generation_config(checkpoint, tmp_path, family, settings):
    folder = checkpoint(family, **settings)
    rows, texts = write_texts(checkpoint(family), folder, make_rows(), tmp_path)
    assert texts == generate(folder, rows)


@pytest.mark.parametrize("family", CODES)
def test_the_target_language_is_the_rows_then_the_configs_then_the_tokenizers(checkpoint, tmp_path, family):
    _, german, french = CODES[family]
    field = get_language_field(family)
    plain = checkpoint(family, num_beams=2)
    language_ids = {code: find_language_id(plain, code) for code in (german, french)}
    in_french = checkpoint(family, num_beams=2, **{field: language_ids[french]})

    mixed_rows = [row | {"tgt_lang": (german, french)[index % 2]} for index, row in enumerate(make_rows())]
    rows, texts = write_texts(plain, in_french, mixed_rows, tmp_path / "rows")
    assert {row["tgt_lang"] for row in rows} == {german, french}
    assert texts == generate(in_french, rows, lambda row: {field: language_ids[row["tgt_lang"]]})

    rows, french_texts = write_texts(plain, in_french, make_rows(), tmp_path / "config")
    assert french_texts == generate(in_french, rows)

    rows, german_texts = write_texts(plain, plain, make_rows(), tmp_path / "plain")
    assert german_texts == generate(plain, rows, lambda row: {field: language_ids[german]})
    assert german_texts != french_texts


@pytest.mark.parametrize("family", ["mbart", "nllb"])
def test_each_sides_language_is_marked_as_its_tokenizer_marks_it(checkpoint, family):
    english, _, french = CODES[family]
    folder = checkpoint(family)
    rows = make_rows(src_lang=french, tgt_lang=english)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, src_lang=french, tgt_lang=english)
    sources = [row["source"] for row in rows]
    batch = tokenizer(sources, text_target=list(LETTERS), padding=True, return_tensors="pt")

    result = pentimento.diagnose_checkpoints(folder, folder, rows, by_block=False)
    assert result["score"][0, 0] == pytest.approx(tiny.loaded(folder, SEQ2SEQ)(**batch).loss.item(), abs=1e-4)


@pytest.mark.parametrize("family", [*CODES, "marian"])
@pytest.mark.parametrize("code", ["klingon", "a"])  # The second is in the vocabulary, as a letter.
def test_an_unknown_language_is_refused(checkpoint, tmp_path, family, code):
    folder = checkpoint(family)
    for key in ["tgt_lang"] if family == "marian" else ["src_lang", "tgt_lang"]:
        with pytest.raises(pentimento.InputError, match=f"does not know the language '(>>)?{code}"):
            start_job(folder, folder, make_rows(**{key: code}), tmp_path)


def test_a_row_without_a_language_does_not_get_that_of_another_row(checkpoint, tmp_path):
    folder = checkpoint("nllb")
    transformers.AutoTokenizer.from_pretrained(folder, tgt_lang=None).save_pretrained(folder)
    rows = make_rows(tgt_lang="fra_Latn")
    del rows[3]["tgt_lang"]
    with pytest.raises(pentimento.InputError, match="Give tgt_lang at row 4"):
        start_job(folder, folder, rows, tmp_path)


def test_marian_is_told_the_rows_language_in_the_source(checkpoint, tmp_path):
    folder = checkpoint("marian")
    rows, texts = write_texts(folder, folder, make_rows(tgt_lang="fra"), tmp_path)
    assert texts == generate(folder, [{"source": f">>fra<< {row['source']}"} for row in rows])


def test_a_tokenizer_that_needs_sentencepiece_says_so(checkpoint, monkeypatch):
    def fail(*args, **kwargs):
        raise ValueError("Unrecognized configuration class")

    folder = checkpoint("marian")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", fail)
    with pytest.raises(pentimento.InputError, match="pip install sentencepiece"):
        pentimento.diagnose_checkpoints(folder, folder, make_rows())


def test_a_text_has_room_to_finish(checkpoint, tmp_path):
    folder = checkpoint("bart", max_length=3)
    rows, texts = write_texts(folder, folder, make_rows(), tmp_path)
    n_reference_tokens = 3
    assert texts == generate(folder, rows, lambda row: {"max_length": 2 * n_reference_tokens + 8})


def test_settings_in_an_older_checkpoints_config_apply(checkpoint, tmp_path):
    folder = checkpoint("bart")
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"no_repeat_ngram_size": 1, "max_length": MAX_LENGTH}))
    rows, texts = write_texts(folder, folder, make_rows(), tmp_path)
    assert texts == generate(checkpoint("bart", no_repeat_ngram_size=1), rows)


def test_an_adapters_generation_config_replaces_its_bases(checkpoint, tmp_path):
    base = checkpoint("t5", **PENALTIES)
    with_beams = checkpoint("t5", **BEAMS)
    adapter = tmp_path / "adapter"
    tiny.add_lora(tiny.loaded(base, SEQ2SEQ), task_type="SEQ_2_SEQ_LM").save_pretrained(adapter)  # It changes nothing.
    shutil.copy(with_beams / "generation_config.json", adapter)
    rows, texts = write_texts(base, adapter, make_rows(), tmp_path)
    assert texts == generate(with_beams, rows)


@pytest.mark.parametrize("family", ["bart", "mbart50"])
def test_without_targets_the_base_model_agrees_with_itself(checkpoint, family):
    folder = checkpoint(family, max_length=240, exponential_decay_length_penalty=[4, 2.0])
    rows = [{"source": row["source"]} for row in make_rows()]
    result = pentimento.diagnose_checkpoints(folder, folder, rows, by_block=False)
    assert result["text_score"].values.tolist() == [[1], [1]]


def test_in_a_repair_each_model_writes_under_the_config_that_it_is_saved_with(kind_case, tmp_path):
    case = kind_case("encoder-decoder")
    before = edit_generation_config(shutil.copytree(case.models[0], tmp_path / "before"), suppress_tokens=[27])
    after = edit_generation_config(shutil.copytree(case.models[1], tmp_path / "after"), suppress_tokens=[24])
    result = pentimento.repair_checkpoints(before, after, case.new, tmp_path / "out", old_data=case.old, keep=0.5)
    texts = pentimento.tables(result)["texts"]

    def writes(model, token_id):
        return texts[model].str.contains(tiny.words([token_id])).any()

    # Token 24 is wanted for the old data, and token 27 for the new.
    assert [writes(model, 24) for model in ("before", "after", "repaired")] == [True, False, False]
    assert [writes(model, 27) for model in ("before", "after", "repaired")] == [False, True, True]
    assert json.loads((tmp_path / "out/model/generation_config.json").read_text())["suppress_tokens"] == [24]


# The ids of <|de|> and <|translate|> in `save_whisper`'s vocabulary.
FORCED_GERMAN_TRANSLATION = [[1, 260], [2, 357]]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"language": "german", "task": "translate", "num_beams": 2},
        {"forced_decoder_ids": FORCED_GERMAN_TRANSLATION},
        {"language": "<|fr|>", "suppress_tokens": list(range(40)), "begin_suppress_tokens": list(range(40, 80))},
        {"language": "de", "return_timestamps": True},
    ],
)
def test_whispers_texts_follow_the_generation_config(checkpoint, tmp_path, settings):
    folder = checkpoint("whisper", **settings)
    rows, texts = write_texts(checkpoint("whisper"), folder, make_clips(), tmp_path)
    assert texts == generate(folder, rows)


def test_whisper_takes_the_rows_language_and_keeps_its_own_task(checkpoint, tmp_path):
    folder = checkpoint("whisper", forced_decoder_ids=FORCED_GERMAN_TRANSLATION)
    clips = [clip | {"language": ("fr_FR", "English")[index % 2]} for index, clip in enumerate(make_clips())]
    rows, texts = write_texts(folder, folder, clips, tmp_path)
    assert texts == generate(folder, rows, lambda row: {"language": row["language"][:2], "task": "translate"})


def test_whispers_labels_begin_with_the_language_and_task_of_its_generation_config(checkpoint, tmp_path):
    folder = checkpoint("whisper", language="german", task="translate")
    example = start_job(folder, folder, make_clips(), tmp_path).old_data[0].examples[0]
    tokens = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(example.targets[:3])
    assert tokens == ["<|de|>", "<|translate|>", "<|notimestamps|>"]
    assert example.origin.is_english


@pytest.mark.parametrize("code", ["klingon", "yue"])  # Only later Whispers have the second.
def test_a_language_that_whisper_lacks_is_refused(checkpoint, tmp_path, code):
    folder = checkpoint("whisper")
    with pytest.raises(pentimento.InputError, match=f"does not know the language '{code}'"):
        start_job(folder, folder, make_clips(language=code), tmp_path)


def test_whispers_table_of_spellings_is_found_in_either_checkpoint(checkpoint, tmp_path):
    after = checkpoint("whisper")
    (after / "normalizer.json").write_text('{"colour": "color"}')
    job = start_job(checkpoint("whisper"), after, make_clips(), tmp_path)
    target = job.old_data[0].examples[0].origin
    assert job.pair.kind.text_metric.normalize("Colour", target) == "color"
