"""Which tokens are scored: those that TRL's SFTTrainer scores, whatever form the rows have."""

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
from pentimento.finetuning.data.language import SMALL_TEXT, read_language_data
from pentimento.finetuning.data.options import DataConfig, Preprocessing

TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
    if not path.stem.endswith("_training")
}
COMMON = ["qwen3", "qwen3_5_think", "llama3_1", "gemma3", "gptoss", "smollm2"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look",
            "description": "Looks.",
            "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "What."}}},
        },
    }
]
CALL = {"name": "look", "arguments": {"at": "sky"}}


def as_stored(rows):
    """Some versions of Arrow sort each record's keys, and the trainer sees them so."""
    return datasets.Dataset.from_list(rows, on_mixed_types="use_json")


def says(role, content="", **more):
    return {"role": role, "content": content, **more}


def talk(at):
    return [says(("user", "assistant")[turn % 2], f"Turn {turn} of talk {at}, à la carte.") for turn in range(4)]


def with_tools(at):
    calling = says("assistant", tool_calls=[{"type": "function", "function": CALL}])
    return {"messages": [talk(at)[0], calling, says("tool", "blue"), talk(at)[3]], "tools": TOOLS}


FORMS = {
    "text": lambda at: {"text": f"This is text number {at}, and it has\ntwo lines."},
    "completion": lambda at: {
        "prompt": f"Question {at}:",
        "completion": f" the answer\r\nto it is {at}, as it must be.",
    },
    "messages": lambda at: {"messages": talk(at)},
    "tools": with_tools,
    "arguments": lambda at: {"messages": talk(at), "chat_template_kwargs": {"enable_thinking": False}},
    "reasoning": lambda at: {"messages": [talk(at)[0], talk(at)[1] | {"reasoning_content": "Let me see."}]},
    "chat completion": lambda at: {"prompt": talk(at)[:3], "completion": talk(at)[3:]},
    "tokens": lambda at: {"input_ids": [*range(at, at + 60)], "labels": [-100] * 9 + [*range(at + 9, at + 60)]},
}


def trainer(folder, tokenizer, rows, **settings):
    model = tiny.built("llama", vocab_size=len(tokenizer), max_position_embeddings=4096, initializer_range=0.3)
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "bf16": False, "max_length": None}
    config = trl.SFTConfig(folder, per_device_eval_batch_size=len(rows), **quiet, **settings)
    data = as_stored(rows)
    return trl.SFTTrainer(model, config, train_dataset=data, eval_dataset=data, processing_class=tokenizer)


def read(rows, template=None, tokenizer=None, **options):
    how = {"max_tokens": 10**6, "context": 512, "text_column": None, "label_column": None, "seed": 0, "longest": 4096}
    return read_language_data(
        rows, "data", Preprocessing(tokenizer or tiny.byte_tokenizer(template), None), DataConfig(**how | options)
    )


def pairs(corpus):
    return sorted((each.inputs["input_ids"].tolist(), each.targets[:-1].tolist()) for each in corpus.examples)


def scored_text(corpus):
    return [tiny.byte_tokenizer().decode(each.targets[each.targets >= 0]) for each in corpus.examples]


@pytest.mark.parametrize(
    ("form", "ours", "theirs"),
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
def test_the_loss_is_the_trainers_own(tmp_path, form, ours, theirs):
    rows, tokenizer = [FORMS[form](at) for at in range(16)], tiny.byte_tokenizer(TEMPLATES["qwen3"])
    sft = trainer(tmp_path, tokenizer, rows, **theirs)
    sft.model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    result = pentimento.diagnose_checkpoints(tmp_path, tmp_path, as_stored(rows), by_block=False, **ours)
    assert result["score"].sel(curve="live").item() == pytest.approx(sft.evaluate()["eval_loss"], abs=1e-4)


@pytest.mark.parametrize(
    "name", [name if name in COMMON else pytest.param(name, marks=pytest.mark.heavy) for name in TEMPLATES]
)
def test_the_tokens_are_the_trainers_own_under_its_templates(tmp_path, name):
    tokenizer, compared = tiny.byte_tokenizer(TEMPLATES[name]), 0
    sft = trainer(tmp_path, tokenizer, [FORMS["text"](0)])
    for form in ("messages", "tools", "reasoning", "chat completion"):
        for score in ("assistant", "all") if form != "chat completion" else [None]:
            data = as_stored([FORMS[form](0)])
            sft.args.assistant_only_loss, sft.completion_only_loss = score == "assistant", score is None
            try:
                marked = trl.chat_template_utils.get_training_chat_template(
                    tokenizer, require_prefix_preservation=False
                )
                sft.chat_template = marked if score == "assistant" else None
                (theirs,) = sft._prepare_dataset(data, tokenizer, sft.args, False, None, "eval")
            except Exception:  # Such as a template that takes no tools.
                continue
            if "talk 0" in tokenizer.decode(theirs["input_ids"]):  # Else it takes only a processor's messages.
                assert pairs(read(data, tokenizer=tokenizer, score=score)) == [
                    (theirs["input_ids"], theirs["labels"][1:])
                ]
                compared += 1
    if not compared and name not in COMMON:
        pytest.skip("TRL takes this template only with a processor.")
    assert compared >= 3


SYSTEM = says("system", "Be brief.")
SHAREGPT = [("human", talk(0)[0]["content"]), ("function_call", json.dumps(CALL)), ("observation", "blue")]
SHAREGPT = [{"from": who, "value": text} for who, text in [*SHAREGPT, ("gpt", talk(0)[3]["content"])]]
A, B, C, D = (each["content"] for each in talk(0))
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
SAME = {
    "Alpaca": (
        {"instruction": "Do", "input": "this", "output": D, "system": "Be brief.", "history": [[A, B]]},
        {"messages": [SYSTEM, *talk(0)[:2], says("user", "Do\nthis"), talk(0)[3]]},
    ),
    "ShareGPT": ({"conversations": SHAREGPT, "tools": json.dumps([TOOLS[0]["function"]])}, with_tools(0)),
    "system column": ({"messages": talk(0), "system": "Be brief."}, {"messages": [SYSTEM, *talk(0)]}),
    "OpenAI's functions": (
        {
            "messages": [
                talk(0)[0],
                says("assistant", None, function_call=AS_TEXT),
                says("function", "blue"),
                talk(0)[3],
            ],
            "functions": [TOOLS[0]["function"]],
        },
        with_tools(0),
    ),
    "OpenAI's weights": (
        {"messages": [talk(0)[0], talk(0)[1] | {"weight": 0}, *talk(0)[2:]]},
        FORMS["chat completion"](0),
    ),
    "parts": (
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in talk(0)]},
        {"messages": talk(0)},
    ),
    "CSV's JSON": ({"messages": json.dumps(talk(0))}, {"messages": talk(0)}),
    "preference": (
        {"prompt": talk(0)[:3], "chosen": talk(0)[3:], "rejected": talk(1)[3:]},
        FORMS["chat completion"](0),
    ),
    "implicit prompt": ({"chosen": talk(0), "rejected": talk(0)[:3] + talk(1)[3:]}, FORMS["chat completion"](0)),
    "ShareGPT's preference": (
        {"conversations": talk(0)[:3], "chosen": {"from": "gpt", "value": D}, "rejected": {"from": "gpt", "value": A}},
        FORMS["chat completion"](0),
    ),
    "plain preference": ({"prompt": A, "chosen": B, "rejected": C}, {"prompt": A, "completion": B}),
}


@pytest.mark.parametrize("form", SAME)
def test_another_trainers_form_reads_as_trls(form):
    theirs, trls = (pairs(read([row], TEMPLATES["qwen2_5"])) for row in SAME[form])
    assert theirs == trls != []


def test_parquet_and_datasets_give_what_json_does(tmp_path):
    """Arrow fills in every key that any row has: here, another tool's arguments."""
    rows = [FORMS[form](at) for at in range(3) for form in ("tools", "messages", "reasoning")]
    rows[0] = json.loads(json.dumps(rows[0]).replace('"at"', '"towards"'))
    rows = json.loads(json.dumps([{"tools": None} | each for each in rows], sort_keys=True))
    data = datasets.Dataset.from_list(rows)
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    as_stored(rows).to_parquet(tmp_path / "b.parquet")
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    (tmp_path / "b.json").write_text(json.dumps(rows))
    files = [tiny.write_rows(tmp_path / "a.jsonl", rows), *tmp_path.glob("*.parquet"), *tmp_path.glob("*.json")]
    truth = pairs(read(rows, TEMPLATES["qwen3"]))
    assert [pairs(read(each, TEMPLATES["qwen3"])) == truth for each in (data, *files)] == [True] * 6


def test_turns_are_found_under_a_template_that_trl_does_not_know():
    """Like Qwen3's, it drops the reasoning of every turn before the last request."""
    rows = [{"messages": [m | {"reasoning_content": "Hm."} for m in [*with_tools(0)["messages"], *talk(0)[2:]]]}]
    (text,) = scored_text(read(rows, TEMPLATES["qwen3"] + "{# changed #}"))
    call = '<tool_call>\n{"name": "look", "arguments": {"at": "sky"}}\n</tool_call>'
    assert text == f"{call}<|im_end|>\n{D}<|im_end|>\n<think>\nHm.\n</think>\n\n{D}<|im_end|>\n"


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        ([with_tools(0)], {}, "template leaves out the 'tool_calls'"),
        ([FORMS["reasoning"](0)], {}, "leaves out the 'reasoning_content'"),
        ([{"messages": talk(0)}], {"longest": 20}, "no response within the context"),
        ([{"messages": talk(0)}], {"longest": 200}, "cut short at 200 tokens"),
    ],
)
def test_nothing_is_dropped_in_silence(rows, options, said):
    assert said in " ".join(map(str, read(rows, TEMPLATES["smollm2"], **options).notices))


def test_a_column_or_rows_that_the_model_would_miss_are_refused():
    rows = [{"question": A, "answer": B, "context": C}]
    with pytest.raises(InputError, match="--ignore-columns context"):
        read(rows)
    assert scored_text(read(rows, ignore_columns=("Context",))) == scored_text(read([{"question": A, "answer": B}]))
    with pytest.raises(InputError, match="2 of its rows have none of the columns 'text', and have 'body'"):
        read([{"text": A}, {"body": B}, {"body": C}])


def test_columns_that_only_repeat_a_row_need_no_option():
    """Alpaca has each row once more as text, and preference data has a rejected response."""
    alpaca = {"instruction": A, "output": B}
    assert scored_text(read([alpaca | {"text": f"### {A} ### {B}"}])) == scored_text(read([alpaca]))
    assert len(read([{"prompt": A, "chosen": B, "rejected": C}])) == 1


def test_responses_that_are_labelled_undesirable_are_not_scored():
    rows = [{"prompt": A, "completion": B, "label": False}, {"prompt": A, "completion": C, "label": True}]
    assert scored_text(read(rows)) == scored_text(read(rows[1:]))


def test_metadata_is_not_warned_of_and_a_video_is_refused():
    assert read([{"messages": talk(0), "prompt": A, "id": 3}, {"text": A, "id": 4}], TEMPLATES["qwen3"]).notices == []
    with pytest.raises(pentimento.InputError, match="videos at row 1"):
        read([{"messages": talk(0), "videos": ["a.mp4"]}], TEMPLATES["qwen3"])


@pytest.mark.parametrize(
    "request_", [{"role": "user", "text": A}, says("user", None), says("user", [{"type": "audio"}])]
)
def test_a_request_that_cannot_be_read_is_not_taken_as_empty(request_):
    with pytest.raises(pentimento.InputError, match="a role and text content"):
        read([{"messages": [request_, talk(0)[1]]}], TEMPLATES["qwen3"])


def test_a_chat_is_not_parted_from_its_prompt():
    (only,) = read([{"messages": talk(0)}], TEMPLATES["smollm2"], context=16).examples
    assert tiny.byte_tokenizer().decode(only.inputs["input_ids"]).count("Turn") == 4


def test_each_window_starts_as_a_text_does():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    corpus = read([{"text": A}], tokenizer=tokenizer, context=8)
    assert {int(each.inputs["input_ids"][0]) for each in corpus.examples} == {256}
    assert "".join(scored_text(corpus)) == A


def test_all_of_a_large_file_is_as_likely_to_be_drawn(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{letter * 7} " * (SMALL_TEXT // 50) for letter in "abcdefghij"))
    corpus = read(tmp_path / "a.txt", context=32, max_tokens=32_000)
    drawn = torch.cat([each.inputs["input_ids"] for each in corpus.examples]).unique(return_counts=True)[1]
    assert drawn.sort().values[:10].tolist() == pytest.approx([2800] * 10, rel=0.35)


def test_every_row_is_reached_though_few_are_held(monkeypatch, tmp_path):
    rows = [{"text": f"Row {at}"} for at in range(400)]
    whole = scored_text(read(rows))
    monkeypatch.setattr("pentimento.finetuning.data.records._HELD", 1)
    assert scored_text(read(tiny.write_rows(tmp_path / "a.jsonl", rows))) == whole
    assert len(set(whole)) == 400


def unquoted(texts):
    return "id\ttext\n" + "".join(f"{at}\t{text}\n" for at, text in enumerate(texts))


@pytest.mark.parametrize(
    ("name", "texts", "write"),
    [
        ("code.csv", ["def f(text, label):\n    return 1", "import os\nx, text, y\n", "z" * 200_000], None),
        ("glue.tsv", ['"An opening', "between", 'a closing"'], unquoted),
        ("said.tsv", ['"Yes," he said', "no"], unquoted),
        ("quoted.tsv", ['a "b"\nc', "de"], None),
    ],
)
def test_delimited_text_is_read_whole(tmp_path, name, texts, write):
    path = tmp_path / name
    path.write_text(write(texts) if write else pd.DataFrame({"text": texts}).to_csv(sep="\t,"[name.endswith("csv")]))
    corpus = read(path, context=10**6)
    assert sorted(tiny.byte_tokenizer().decode(each.inputs["input_ids"]) for each in corpus.examples) == sorted(texts)
    assert corpus.notices == []


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_a_file_that_is_not_utf8_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes("text\nun café noir\n".encode("cp1252"))
    with pytest.raises(InputError, match="not valid UTF-8"):
        read(tmp_path / name)
    (tmp_path / name).write_bytes("text\nun café noir\n".encode("utf-16"))
    assert "n café noir" in scored_text(read(tmp_path / name))[0]
