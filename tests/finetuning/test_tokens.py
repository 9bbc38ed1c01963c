"""The tokens that are scored are those that TRL's `SFTTrainer` scores, whatever format the rows have."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
import tiny_checkpoints as tiny
import torch
import trl
from tokenizers import processors

import pentimento
from pentimento import InputError
from pentimento.finetuning.data.language import MAX_SMALL_FILE_BYTES, read_language_data
from pentimento.finetuning.data.options import DataConfig, Preprocessing

# Every chat template that TRL ships, without its own variants for training.
TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")
}

# These are tested in every run, and the others only with the heavy tests.
COMMON_TEMPLATES = ["qwen3", "qwen3_5_think", "llama3_1", "gemma3", "gptoss", "smollm2"]

FUNCTION_SCHEMA = {
    "name": "look",
    "description": "Looks.",
    "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "What."}}},
}
FUNCTION_CALL = {"name": "look", "arguments": {"at": "sky"}}


def make_message(role, content="", **other_keys):
    return {"role": role, "content": content, **other_keys}


def make_messages(number):
    """Make two exchanges between the user and the assistant, whose texts include `number`."""
    roles = ["user", "assistant", "user", "assistant"]
    return [make_message(role, f"Turn {turn} of talk {number}, à la carte.") for turn, role in enumerate(roles)]


def make_row(row_format, number=0):
    """Make a row in one of TRL's formats. Rows with different numbers differ."""
    messages = make_messages(number)
    tool_call = make_message("assistant", tool_calls=[{"type": "function", "function": FUNCTION_CALL}])
    token_ids = list(range(number, number + 60))
    rows = {
        "text": {"text": f"This is text number {number}, and it has\ntwo lines."},
        "completion": {
            "prompt": f"Question {number}:",
            "completion": f" the answer\r\nto it is {number}, as it must be.",
        },
        "messages": {"messages": messages},
        "tools": {
            "messages": [messages[0], tool_call, make_message("tool", "blue"), messages[3]],
            "tools": [{"type": "function", "function": FUNCTION_SCHEMA}],
        },
        "arguments": {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}},
        "reasoning": {"messages": [messages[0], messages[1] | {"reasoning_content": "Let me see."}]},
        "chat completion": {"prompt": messages[:3], "completion": messages[3:]},
        "tokens": {"input_ids": token_ids, "labels": [-100] * 9 + token_ids[9:]},
    }
    return rows[row_format]


MESSAGES = make_messages(0)
PROMPT = MESSAGES[0]["content"]
RESPONSE = MESSAGES[1]["content"]
SECOND_PROMPT = MESSAGES[2]["content"]
SECOND_RESPONSE = MESSAGES[3]["content"]
OTHER_TEXT = "Something else altogether."
SYSTEM_MESSAGE = make_message("system", "Be brief.")


def to_dataset(rows):
    """Store rows as a trainer gets them. Some versions of Arrow sort the keys of each dictionary."""
    return datasets.Dataset.from_list(rows, on_mixed_types="use_json")


def make_trainer(folder, tokenizer, rows, **sft_options):
    """Make an `SFTTrainer` for an untrained model, which evaluates all `rows` in one batch."""
    model = tiny.built("llama", vocab_size=len(tokenizer), max_position_embeddings=4096, initializer_range=0.3)
    config = trl.SFTConfig(
        folder,
        per_device_eval_batch_size=len(rows),
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        bf16=False,
        max_length=None,
        **sft_options,
    )
    dataset = to_dataset(rows)
    return trl.SFTTrainer(model, config, train_dataset=dataset, eval_dataset=dataset, processing_class=tokenizer)


def read_corpus(source, template=None, tokenizer=None, **options):
    """Read a source for a causal language model, by default whole and with one token for each byte."""
    defaults = {
        "max_tokens": 10**6,
        "context": 512,
        "text_column": None,
        "label_column": None,
        "seed": 0,
        "max_length": 4096,
    }
    preprocessing = Preprocessing(tokenizer or tiny.byte_tokenizer(template), None)
    return read_language_data(source, "data", preprocessing, DataConfig(**(defaults | options)))


def get_ids_and_labels(corpus):
    """Return the token ids of each example with the labels of all tokens but the first, in sorted order."""
    return sorted((example.inputs["input_ids"].tolist(), example.targets[:-1].tolist()) for example in corpus.examples)


def decode_inputs(corpus):
    tokenizer = tiny.byte_tokenizer()
    return [tokenizer.decode(example.inputs["input_ids"]) for example in corpus.examples]


def decode_targets(corpus):
    tokenizer = tiny.byte_tokenizer()
    return [tokenizer.decode(example.targets[example.targets >= 0]) for example in corpus.examples]


# Agreement with TRL


@pytest.mark.parametrize(
    ("row_format", "options", "sft_options"),
    [
        ("text", {"end_token": True}, {}),
        ("completion", {}, {}),
        ("completion", {"score": "all"}, {"completion_only_loss": False}),
        ("messages", {"score": "all"}, {}),
        ("tools", {}, {"assistant_only_loss": True}),
        ("arguments", {}, {"assistant_only_loss": True}),
        ("chat completion", {}, {}),
        ("tokens", {}, {}),
    ],
)
def test_loss_matches_sft_trainer(tmp_path, row_format, options, sft_options):
    rows = [make_row(row_format, number) for number in range(16)]
    tokenizer = tiny.byte_tokenizer(TEMPLATES["qwen3"])
    trainer = make_trainer(tmp_path, tokenizer, rows, **sft_options)
    trainer.model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    result = pentimento.diagnose_checkpoints(tmp_path, tmp_path, to_dataset(rows), by_block=False, **options)

    assert result["score"].sel(curve="live").item() == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-4)


def tokenize_with_trl(trainer, tokenizer, dataset, score):
    """Return the one row of `dataset` as the trainer tokenizes it, or None if it cannot."""
    trainer.args.assistant_only_loss = score == "assistant"
    trainer.completion_only_loss = score is None
    try:
        training_template = trl.chat_template_utils.get_training_chat_template(
            tokenizer, require_prefix_preservation=False
        )
        trainer.chat_template = training_template if score == "assistant" else None
        (row,) = trainer._prepare_dataset(dataset, tokenizer, trainer.args, False, None, "eval")
    except Exception:  # For example, the template takes no tools.
        return None
    # A template that takes only the messages of a processor leaves their text out.
    return row if "talk 0" in tokenizer.decode(row["input_ids"]) else None


@pytest.mark.parametrize(
    "name", [name if name in COMMON_TEMPLATES else pytest.param(name, marks=pytest.mark.heavy) for name in TEMPLATES]
)
def test_tokens_match_sft_trainer_for_each_template(tmp_path, name):
    tokenizer = tiny.byte_tokenizer(TEMPLATES[name])
    trainer = make_trainer(tmp_path, tokenizer, [make_row("text")])
    cases = [
        ("messages", "assistant"),
        ("messages", "all"),
        ("tools", "assistant"),
        ("tools", "all"),
        ("reasoning", "assistant"),
        ("reasoning", "all"),
        ("chat completion", None),
    ]

    n_compared = 0
    for row_format, score in cases:
        dataset = to_dataset([make_row(row_format)])
        expected = tokenize_with_trl(trainer, tokenizer, dataset, score)
        if expected is None:
            continue
        corpus = read_corpus(dataset, tokenizer=tokenizer, score=score)
        assert get_ids_and_labels(corpus) == [(expected["input_ids"], expected["labels"][1:])]
        n_compared += 1

    if n_compared == 0 and name not in COMMON_TEMPLATES:
        pytest.skip("TRL takes this template only with a processor.")
    assert n_compared >= 3


def test_assistant_turns_are_found_in_a_template_that_trl_does_not_know():
    # TRL knows a template by its exact text. This one drops the reasoning of every turn before the last prompt.
    template = TEMPLATES["qwen3"] + "{# changed #}"
    messages = make_row("tools")["messages"] + MESSAGES[2:]
    row = {"messages": [message | {"reasoning_content": "Hm."} for message in messages]}

    (scored_text,) = decode_targets(read_corpus([row], template))

    assert scored_text == (
        '<tool_call>\n{"name": "look", "arguments": {"at": "sky"}}\n</tool_call><|im_end|>\n'
        f"{SECOND_RESPONSE}<|im_end|>\n"
        f"<think>\nHm.\n</think>\n\n{SECOND_RESPONSE}<|im_end|>\n"
    )


# The formats of other trainers

OTHER_LAST_MESSAGE = make_messages(1)[3]

# Each entry has a row in another format, and the same row in TRL's.
EQUIVALENT_ROWS = {
    "Alpaca": (
        {
            "instruction": "Do",
            "input": "this",
            "output": SECOND_RESPONSE,
            "system": "Be brief.",
            "history": [[PROMPT, RESPONSE]],
        },
        {"messages": [SYSTEM_MESSAGE, *MESSAGES[:2], make_message("user", "Do\nthis"), MESSAGES[3]]},
    ),
    "ShareGPT": (
        {
            "conversations": [
                {"from": "human", "value": PROMPT},
                {"from": "function_call", "value": json.dumps(FUNCTION_CALL)},
                {"from": "observation", "value": "blue"},
                {"from": "gpt", "value": SECOND_RESPONSE},
            ],
            "tools": json.dumps([FUNCTION_SCHEMA]),
        },
        make_row("tools"),
    ),
    "ms-swift's query": (
        {"query": PROMPT, "response": RESPONSE},
        {"messages": MESSAGES[:2]},
    ),
    "ms-swift's tool calls": (
        {
            "messages": [
                *MESSAGES[:2],
                *[make_message("tool_call", json.dumps(FUNCTION_CALL))] * 2,
                *[make_message("tool_response", "blue")] * 2,
                MESSAGES[3],
            ],
            "tools": json.dumps([FUNCTION_SCHEMA]),
        },
        {
            "messages": [
                MESSAGES[0],
                MESSAGES[1] | {"tool_calls": [{"type": "function", "function": FUNCTION_CALL}] * 2},
                *[make_message("tool", "blue")] * 2,
                MESSAGES[3],
            ],
            "tools": [{"type": "function", "function": FUNCTION_SCHEMA}],
        },
    ),
    "ms-swift's loss": (
        {"messages": [MESSAGES[0], MESSAGES[1] | {"loss": False}, MESSAGES[2], MESSAGES[3] | {"loss": True}]},
        make_row("chat completion"),
    ),
    "system column": (
        {"messages": MESSAGES, "system": "Be brief."},
        {"messages": [SYSTEM_MESSAGE, *MESSAGES]},
    ),
    "OpenAI's functions": (
        {
            "messages": [
                MESSAGES[0],
                make_message("assistant", None, function_call={"name": "look", "arguments": '{"at": "sky"}'}),
                make_message("function", "blue"),
                MESSAGES[3],
            ],
            "functions": [FUNCTION_SCHEMA],
        },
        make_row("tools"),
    ),
    "OpenAI's weights": (
        {"messages": [MESSAGES[0], MESSAGES[1] | {"weight": 0}, *MESSAGES[2:]]},
        make_row("chat completion"),
    ),
    "content in parts": (
        {"messages": [message | {"content": [{"type": "text", "text": message["content"]}]} for message in MESSAGES]},
        make_row("messages"),
    ),
    "JSON text, as in CSV": (
        {"messages": json.dumps(MESSAGES)},
        make_row("messages"),
    ),
    "preference": (
        {"prompt": MESSAGES[:3], "chosen": MESSAGES[3:], "rejected": [OTHER_LAST_MESSAGE]},
        make_row("chat completion"),
    ),
    "implicit prompt": (
        {"chosen": MESSAGES, "rejected": [*MESSAGES[:3], OTHER_LAST_MESSAGE]},
        make_row("chat completion"),
    ),
    "ShareGPT's preference": (
        {
            "conversations": MESSAGES[:3],
            "chosen": {"from": "gpt", "value": SECOND_RESPONSE},
            "rejected": {"from": "gpt", "value": OTHER_TEXT},
        },
        make_row("chat completion"),
    ),
    "plain preference": (
        {"prompt": PROMPT, "chosen": RESPONSE, "rejected": OTHER_TEXT},
        {"prompt": PROMPT, "completion": RESPONSE},
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT_ROWS)
def test_other_formats_give_the_same_tokens_as_trls(name):
    row, trl_row = EQUIVALENT_ROWS[name]
    expected = get_ids_and_labels(read_corpus([trl_row], TEMPLATES["qwen2_5"]))
    assert expected != []
    assert get_ids_and_labels(read_corpus([row], TEMPLATES["qwen2_5"])) == expected


def test_every_source_gives_the_same_tokens_as_a_list_of_rows(tmp_path):
    rows = []
    for number in range(3):
        for row_format in ("tools", "messages", "reasoning"):
            rows.append({"tools": None} | make_row(row_format, number))
    # Arrow fills in every key that any row has, so give the tool of one row another argument.
    rows[0] = json.loads(json.dumps(rows[0]).replace('"at"', '"towards"'))
    rows = json.loads(json.dumps(rows, sort_keys=True))

    pd.DataFrame(rows).to_parquet(tmp_path / "pandas.parquet")
    to_dataset(rows).to_parquet(tmp_path / "datasets.parquet")
    (tmp_path / "indented.json").write_text(json.dumps(rows, indent=1))
    (tmp_path / "one_line.json").write_text(json.dumps(rows))
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    file_names = ["pandas.parquet", "datasets.parquet", "indented.json", "one_line.json", "rows.jsonl"]
    sources = [datasets.Dataset.from_list(rows)] + [tmp_path / name for name in file_names]

    expected = get_ids_and_labels(read_corpus(rows, TEMPLATES["qwen3"]))
    for source in sources:
        assert get_ids_and_labels(read_corpus(source, TEMPLATES["qwen3"])) == expected, source


# What is left out or refused


@pytest.mark.parametrize(
    ("row_format", "options", "message"),
    [
        ("tools", {}, "template leaves out the 'tool_calls'"),
        ("reasoning", {}, "leaves out the 'reasoning_content'"),
        ("messages", {"max_length": 20}, "no response within the context"),
        ("messages", {"max_length": 200}, "cut short at 200 tokens"),
    ],
)
def test_dropped_content_gives_a_notice(row_format, options, message):
    corpus = read_corpus([make_row(row_format)], TEMPLATES["smollm2"], **options)
    assert message in " ".join(map(str, corpus.notices))


def test_an_unread_context_column_is_refused_unless_it_is_ignored():
    row = {"question": PROMPT, "answer": RESPONSE}
    row_with_context = row | {"context": OTHER_TEXT}
    with pytest.raises(InputError, match="--ignore-columns context"):
        read_corpus([row_with_context])

    corpus = read_corpus([row_with_context], ignore_columns=("Context",))
    assert decode_targets(corpus) == decode_targets(read_corpus([row]))


def test_rows_with_their_text_in_another_column_are_refused():
    with pytest.raises(InputError, match="2 of its rows have none of the columns 'text', and have 'body'"):
        read_corpus([{"text": PROMPT}, {"body": RESPONSE}, {"body": OTHER_TEXT}])


def test_alpacas_text_column_and_rejected_responses_need_not_be_ignored():
    row = {"instruction": PROMPT, "output": RESPONSE}
    row_with_text = row | {"text": f"### {PROMPT} ### {RESPONSE}"}
    assert decode_targets(read_corpus([row_with_text])) == decode_targets(read_corpus([row]))
    assert len(read_corpus([{"prompt": PROMPT, "chosen": RESPONSE, "rejected": OTHER_TEXT}])) == 1


def test_undesirable_responses_are_not_scored():
    undesirable = {"prompt": PROMPT, "completion": OTHER_TEXT, "label": False}
    desirable = {"prompt": PROMPT, "completion": RESPONSE, "label": True}
    assert decode_targets(read_corpus([undesirable, desirable])) == decode_targets(read_corpus([desirable]))


def test_metadata_columns_give_no_notice():
    rows = [{"messages": MESSAGES, "prompt": PROMPT, "id": 3}, {"text": PROMPT, "id": 4}]
    assert read_corpus(rows, TEMPLATES["qwen3"]).notices == []


def test_a_video_is_refused():
    with pytest.raises(InputError, match="videos at row 1"):
        read_corpus([{"messages": MESSAGES, "videos": ["a.mp4"]}], TEMPLATES["qwen3"])


@pytest.mark.parametrize(
    "user_message",
    [{"role": "user", "text": PROMPT}, make_message("user", None), make_message("user", [{"type": "audio"}])],
)
def test_an_unreadable_message_is_refused_and_not_read_as_empty(user_message):
    with pytest.raises(InputError, match="a role and text content"):
        read_corpus([{"messages": [user_message, MESSAGES[1]]}], TEMPLATES["qwen3"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": PROMPT, "output": RESPONSE, "history": 3}, "history at row 1 must be a list"),
        ({"messages": MESSAGES, "tools": [1]}, "Row 1: The chat template refuses"),
        ({"input_ids": [[1], [2, 3]]}, "At row 1, input_ids must be a list"),
    ],
)
def test_a_cell_of_the_wrong_type_is_refused_with_its_row(row, message):
    with pytest.raises(InputError, match=message):
        read_corpus([row], TEMPLATES["qwen3"])


# Windows and sampling


def test_a_conversation_is_not_cut_into_windows():
    (text,) = decode_inputs(read_corpus([make_row("messages")], TEMPLATES["smollm2"], context=16))
    assert text.count("Turn") == 4


def test_every_window_starts_with_the_bos_token():
    bos_token_id = 256
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", bos_token_id)]
    )

    corpus = read_corpus([{"text": PROMPT}], tokenizer=tokenizer, context=8)

    assert {int(example.inputs["input_ids"][0]) for example in corpus.examples} == {bos_token_id}
    assert "".join(decode_targets(corpus)) == PROMPT


def test_a_large_text_file_is_sampled_uniformly(tmp_path):
    # Each tenth of the file repeats a word of seven equal letters.
    n_words = MAX_SMALL_FILE_BYTES // 50
    path = tmp_path / "a.txt"
    path.write_text("".join(f"{letter * 7} " * n_words for letter in "abcdefghij"))

    corpus = read_corpus(path, context=32, max_tokens=32_000)

    token_ids = torch.cat([example.inputs["input_ids"] for example in corpus.examples])
    _, counts = token_ids.unique(return_counts=True)
    letter_counts = sorted(counts.tolist())[:10]  # The most frequent token is the space.
    assert letter_counts == pytest.approx([2800] * 10, rel=0.35)


def test_the_sample_does_not_depend_on_how_many_rows_fit_in_memory(monkeypatch, tmp_path):
    rows = [{"text": f"Row {number}"} for number in range(400)]
    in_one_pass = decode_targets(read_corpus(rows))

    monkeypatch.setattr("pentimento.finetuning.data.records._FIRST_PASS_BYTES", 1)
    in_several_passes = decode_targets(read_corpus(tiny.write_rows(tmp_path / "a.jsonl", rows)))

    assert in_several_passes == in_one_pass
    assert len(set(in_one_pass)) == 400


# Text files


def format_csv(texts):
    return pd.DataFrame({"text": texts}).to_csv()


def format_quoted_tsv(texts):
    return pd.DataFrame({"text": texts}).to_csv(sep="\t")


def format_unquoted_tsv(texts):
    """Format texts as in GLUE's files, where a quotation mark is part of the text."""
    return "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))


@pytest.mark.parametrize(
    ("name", "texts", "format_file"),
    [
        ("code.csv", ["def f(text, label):\n    return 1", "import os\nx, text, y\n", "z" * 200_000], format_csv),
        ("glue.tsv", ['"An opening', "between", 'a closing"'], format_unquoted_tsv),
        ("said.tsv", ['"Yes," he said', "no"], format_unquoted_tsv),
        ("quoted.tsv", ['a "b"\nc', "de"], format_quoted_tsv),
    ],
)
def test_delimited_text_is_read_exactly(tmp_path, name, texts, format_file):
    path = tmp_path / name
    path.write_text(format_file(texts))

    corpus = read_corpus(path, context=10**6)

    assert sorted(decode_inputs(corpus)) == sorted(texts)
    assert corpus.notices == []


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_utf16_is_read_and_a_legacy_encoding_is_refused(tmp_path, name):
    path = tmp_path / name
    content = "text\nun café noir\n"

    path.write_bytes(content.encode("cp1252"))
    with pytest.raises(InputError, match="not valid UTF-8"):
        read_corpus(path)

    path.write_bytes(content.encode("utf-16"))
    assert "n café noir" in decode_targets(read_corpus(path))[0]
