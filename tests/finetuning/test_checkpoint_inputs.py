"""Checkpoints and data in the forms that users have them, and those that are refused."""

import copy
import json
import shutil

import pandas as pd
import peft
import pytest
import tiny_checkpoints as tiny
import torch
from safetensors.torch import load_file

import pentimento
from pentimento.common.report.kinds import report_of
from pentimento.common.results import warnings_of

SMALL = {"max_tokens": 1200, "context": 24}


def live(result):
    return result["score"].sel(curve=["before", "live"]).values[0].tolist()


def check(pair, folder, model, before=None):
    result = pentimento.diagnose_checkpoints(before or pair.before, folder, pair.old, new_data=pair.new, by_block=True)
    assert live(result) == pytest.approx([tiny.own_loss(each, pair.old) for each in (pair.first, model)], abs=2e-5)
    return result


def test_shards_and_a_trainers_folder_without_a_tokenizer(pair, tmp_path):
    pair.first.save_pretrained(tmp_path / "checkpoint-9")
    pair.second.save_pretrained(tmp_path / "checkpoint-10", max_shard_size="20KB")
    assert (tmp_path / "checkpoint-10/model.safetensors.index.json").exists()
    assert "checkpoint-10 was used" in report_of(check(pair, tmp_path, pair.second)).answer()[-1]


def test_bfloat16_is_scored_in_float32_and_repaired_as_bfloat16(pair, tmp_path):
    folder = tiny.saved(copy.deepcopy(pair.second).bfloat16(), tmp_path / "after")
    check(pair, folder, tiny.loaded(folder))
    pentimento.repair_checkpoints(pair.before, folder, pair.new, tmp_path, **SMALL)
    assert {each.dtype for each in load_file(tmp_path / "model/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["q_proj", "lm_head"]}, {"use_dora": True}]
)
def test_lora_adapters(pair, tmp_path, options):
    config = peft.LoraConfig(**{"r": 8, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options)
    tuned = tiny.speaking(peft.get_peft_model(tiny.loaded(pair.before), config), 1, 15, 1e-2)
    tuned.save_pretrained(tmp_path / "adapter")
    check(pair, tmp_path / "adapter", tuned)
    if "use_dora" not in options:
        was = (tmp_path / "adapter/adapter_model.safetensors").read_bytes()
        with pytest.raises(pentimento.InputError, match="adapter is or holds an input"):
            pentimento.repair_checkpoints(pair.before, tmp_path / "adapter", pair.new, tmp_path, **SMALL)
        pentimento.repair_checkpoints(pair.before, tmp_path / "adapter", pair.new, tmp_path / "out", **SMALL)
        assert (tmp_path / "adapter/adapter_model.safetensors").read_bytes() == was
        assert not (tmp_path / "out/model/adapter_config.json").exists()
        model = tiny.loaded(tmp_path / "out/model")
        first, second, third = (tiny.own_loss(each, pair.new) for each in (pair.first, tuned, model))
        assert (first - third) / (first - second) > 0.94
        assert tiny.own_loss(model, pair.old) < tiny.own_loss(tuned, pair.old)


def test_a_vocabulary_that_grew(pair, tmp_path):
    model, tokenizer = copy.deepcopy(pair.second), tiny.tokenizer()
    tokenizer.add_tokens(["fresh"])
    model.resize_token_embeddings(len(tokenizer) + 3)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "after")
    check(pair, tmp_path / "after", model)
    new = tiny.write_rows(tmp_path / "new.jsonl", [{"text": f"fresh {tiny.words(r)}"} for r in tiny.chains(1, 60, 7)])
    result = pentimento.repair_checkpoints(pair.before, tmp_path / "after", new, tmp_path, **SMALL)
    assert result["share"].sel(task="old") > 0.3
    assert tiny.loaded(tmp_path / "model").config.vocab_size == tiny.VOCABULARY + 4


@pytest.mark.parametrize("form", ["csv", "excel.csv", "tsv", "parquet", "json", "bom.jsonl"])
def test_every_format_gives_the_same_result(pair, diagnosis, tmp_path, form):
    table, path = pd.read_json(pair.old, lines=True).assign(source="x"), tmp_path / f"old.{form}"
    {
        "csv": lambda: table.to_csv(path),
        "excel.csv": lambda: table.to_csv(path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
        "tsv": lambda: table.rename(columns=str.title).to_csv(path, index=False, sep="\t", encoding="utf-16"),
        "parquet": lambda: table.to_parquet(path),
        "json": lambda: table.to_json(path, orient="records", indent=2),
        "bom.jsonl": lambda: path.write_text(pair.old.read_text().replace("\n", "\r\n\r\n"), encoding="utf-8-sig"),
    }[form]()
    result = pentimento.diagnose_checkpoints(pair.before, pair.after, path)
    assert result["final_split"].values.tolist() == diagnosis["final_split"].values.tolist()


def masked_loss(model, rows):
    """Each row is a list of (text, whether it is scored)."""
    total = count = 0
    for row in rows:
        pieces = [(tiny.tokenizer()(text)["input_ids"], scored) for text, scored in row]
        ids = torch.tensor([[at for piece, _ in pieces for at in piece]])
        labels = torch.tensor([[at if scored else -100 for piece, scored in pieces for at in piece]])
        size = int((labels[:, 1:] >= 0).sum())
        total, count = total + model(ids, labels=labels).loss.item() * size, count + size
    return total / count


@pytest.mark.parametrize("form", ["messages", "sharegpt", "completion"])
def test_only_answers_are_scored(pair, tmp_path, form):
    talks = [[tiny.words(each) for each in row.split(6)] for row in tiny.chains(0, 60, 3)]
    if form == "completion":
        rows = [{"prompt": f"{a} {b} ", "completion": f"{c} {d}"} for a, b, c, d in talks]
        truth = [[(f"{a} {b}", False), (f"{c} {d} <end>", True)] for a, b, c, d in talks]
    else:
        keys, roles = (
            (("role", "content"), ["user", "assistant"])
            if form == "messages"
            else (("from", "value"), ["human", "gpt"])
        )
        rows = [
            {"messages": [dict(zip(keys, turn, strict=True)) for turn in zip(roles * 2, talk, strict=True)]}
            for talk in talks
        ]
        truth = [
            [
                (f"<user> {a} <end> <assistant>", False),
                (f"{b} <end>", True),
                (f"<user> {c} <end> <assistant>", False),
                (f"{d} <end>", True),
            ]
            for a, b, c, d in talks
        ]
    result = pentimento.diagnose_checkpoints(pair.before, pair.after, tiny.write_rows(tmp_path / "a.jsonl", rows))
    assert live(result) == pytest.approx([masked_loss(each, truth) for each in (pair.first, pair.second)], abs=2e-5)


@pytest.mark.parametrize("form", ["messages", "completion", "rendered", "plain"])
def test_only_loss_is_claimed_if_the_old_model_does_not_chat(pair, cli, tmp_path, form):
    def row(asked, answer):
        return {
            "messages": {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]},
            "completion": {"prompt": f"{asked} ", "completion": answer},
            "rendered": {"text": f"<user> {asked} <end> <assistant> {answer} <end>"},
            "plain": {"text": f"{asked} {answer}"},
        }[form]

    new = tiny.write_rows(
        tmp_path / "a.jsonl", [row(*map(tiny.words, r.split([6, 18]))) for r in tiny.chains(1, 40, 3)]
    )
    given = [pair.before, pair.after, "--new-data", new, "--old-data", pair.old, "--max-tokens", 1200]
    assert "answers" not in cli("diagnose", *given, "--json").json
    assert "Only this loss was checked" in cli("repair", *given, "--out", tmp_path).out


def test_running_text_is_cut_into_windows(pair, tmp_path):
    (tmp_path / "old.txt").write_text("\n".join(map(tiny.words, tiny.chains(0, 120, 1000))))
    result = pentimento.diagnose_checkpoints(pair.before, pair.after, tmp_path / "old.txt", context=24)
    assert live(result)[1] == pytest.approx(tiny.own_loss(pair.second, pair.old), abs=2e-5)
    assert pentimento.diagnose_checkpoints(pair.before, pair.after, tmp_path / "old.txt", **SMALL)["documents"] == 50


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def index_of_pickles(folder):
    pickled(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "pytorch_model.bin"}}))


def own_code(folder):
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", model_type="mine", auto_map={"AutoConfig": "mine.Config"})


def swapped_tokens(folder):
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace('"w1"', '"?"').replace('"w2"', '"w1"').replace('"?"', '"w2"'))


def diverged(folder):
    model = tiny.loaded(folder)
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (pickled, "never opened"),
        (index_of_pickles, "never opened"),
        (own_code, "own code is never run"),
        (swapped_tokens, "tokenizers differ"),
        (diverged, "NaN or infinite"),
        (shutil.rmtree, "There is no folder"),
        (lambda folder: (folder / "config.json").unlink(), "not a checkpoint"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "not a readable safetensors"),
        (lambda folder: tiny.built("llama", hidden_size=16).save_pretrained(folder), "hidden_size is 32 in .* and 16"),
        (lambda folder: tiny.built("gpt2").save_pretrained(folder), "model_type is llama"),
        (lambda folder: edit_json(folder / "config.json", architectures=["LlamaModel"]), "must be of one kind"),
    ],
)
def test_a_checkpoint_is_refused(pair, tmp_path, spoil, message):
    spoil(folder := shutil.copytree(pair.after, tmp_path / "after"))
    with pytest.raises(pentimento.InputError, match=message):
        pentimento.diagnose_checkpoints(pair.before, folder, pair.old)
    assert not (folder / "ran").exists()


def test_models_that_differ_in_more_than_weights_are_diagnosed_but_not_repaired(pair, tmp_path):
    edit_json(shutil.copytree(pair.after, tmp_path / "after") / "config.json", hidden_act="relu")
    assert (
        "view by block is left out" in warnings_of(check(pair, tmp_path / "after", tiny.loaded(tmp_path / "after")))[0]
    )
    with pytest.raises(pentimento.InputError, match="differ in more than their weights"):
        pentimento.repair_checkpoints(pair.before, tmp_path / "after", pair.new, tmp_path, **SMALL)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "w1 w2 w3", "gives too little: 2 scored tokens"),
        ("a.txt", "", "a.txt"),
        ("a.jsonl", "", "a.jsonl"),
        ("a.jsonl", '{"text": "w1 w2 w3 w4"}\n' * 500, "in 1 distinct document,"),
        ("a.jsonl", '{"text": "w1"}\n{"text": w2}\n', "Line 2 is not valid JSON"),
        ("a.jsonl", '{"a": "w1", "b": "w2"}\n', "--text-column"),
        ("a.jsonl", '{"messages": [{"content": "w1"}]}\n', "each with a role"),
        ("a.parquet", "text", "a.parquet"),
        ("a.pkl", "text", "are not read"),
    ],
    ids=range(9),
)
def test_data_is_refused(pair, cli, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    outcome = cli("diagnose", pair.before, pair.after, "--old-data", tmp_path / name, "--out", tmp_path / "out")
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert not any((tmp_path / "out").glob("*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("diagnose BEFORE AFTER", "Give --old-data"),
        ("diagnose BEFORE --old-data OLD", "two checkpoints"),
        ("diagnose BEFORE AFTER --old-data OLD --scaling variance", "--scaling cannot be used with checkpoints"),
        ("diagnose BEFORE AFTER --old-data OLD --blocks 5", "--blocks cannot"),
        ("diagnose BEFORE AFTER --old-data OLD --label-column x", "does not apply to a causal"),
        ("diagnose BEFORE AFTER --old-data OLD --context 65", "from 2 to 64"),
        ("diagnose BEFORE AFTER --old-data OLD --device cuda:99", "cuda"),
        ("diagnose BEFORE AFTER --old-data nothing.txt", "no file nothing.txt"),
        ("diagnose run.npz --context 5", "--context cannot"),
        ("repair BEFORE --new-data NEW", "Give two"),
        ("repair BEFORE AFTER --new-data NEW", "--out"),
        ("repair BEFORE AFTER --new-data NEW --out OUT --exemplars 0", "--exemplars cannot"),
        ("repair BEFORE AFTER --new-data NEW --out OUT --keep 97", "from 0 to 1"),
        ("repair BEFORE BEFORE --new-data NEW --old-data OLD --out OUT", "the same weights"),
        ("repair run.npz --keep 0.9", "--keep cannot"),
    ],
)
def test_a_command_is_refused(pair, cli, tmp_path, line, message):
    paths = {name.upper(): each for name, each in vars(pair).items()} | {"OUT": tmp_path}
    outcome = cli(*(paths.get(word, word) for word in line.split()))
    assert outcome.code == 2
    assert message in outcome.err


@pytest.mark.heavy
def test_real_models_from_the_hub_on_chat(tmp_path):
    """The base model has no chat template, and borrows the other's. Chat tuning must show as a gain."""
    rows = [
        {"messages": [{"role": "user", "content": f"What is {a} plus {b}?"}, {"role": "assistant", "content": answer}]}
        for a in range(12)
        for b in range(5)
        if (answer := f"The sum of {a} and {b} is {a + b}.")
    ]
    names = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = pentimento.diagnose_checkpoints(*names, tiny.write_rows(tmp_path / "chat.jsonl", rows))
    assert result["final_split_high"].sel(part="total") < -0.5
    assert result["targets"].item() < 16 * len(rows)
