"""Checkpoints and data in the formats that users have, and those that are refused."""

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
from pentimento.common.report.kinds import make_report
from pentimento.common.results import get_warnings

# These options read little data, so that a repair is quick.
SMALL_SAMPLE = {"max_tokens": 1200, "context": 24}


def get_losses(result):
    """Return the losses of the base model and of the fine-tuned model on the first data set."""
    return result["score"].sel(curve=["before", "live"]).values[0].tolist()


def diagnose_and_check_losses(pair, folder, finetuned_model):
    """Diagnose the checkpoint in `folder`, and check its losses against those that Transformers computes."""
    result = pentimento.diagnose_checkpoints(pair.before, folder, pair.old, new_data=pair.new, by_block=True)
    expected = [tiny.own_loss(model, pair.old) for model in (pair.first, finetuned_model)]
    assert get_losses(result) == pytest.approx(expected, abs=2e-5)
    return result


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


# Formats of checkpoints


def test_a_trainers_output_folder_with_shards_and_no_tokenizer_is_read(pair, tmp_path):
    pair.first.save_pretrained(tmp_path / "checkpoint-9")
    pair.second.save_pretrained(tmp_path / "checkpoint-10", max_shard_size="20KB")
    assert (tmp_path / "checkpoint-10/model.safetensors.index.json").exists()

    result = diagnose_and_check_losses(pair, tmp_path, pair.second)

    assert "checkpoint-10 was used" in make_report(result).answer()[-1]


def test_bfloat16_is_scored_in_float32_and_repaired_as_bfloat16(pair, tmp_path):
    folder = tiny.saved(copy.deepcopy(pair.second).bfloat16(), tmp_path / "after")
    diagnose_and_check_losses(pair, folder, tiny.loaded(folder))

    pentimento.repair_checkpoints(pair.before, folder, pair.new, tmp_path, **SMALL_SAMPLE)

    weights = load_file(tmp_path / "model/model.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "lora_options",
    [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["q_proj", "lm_head"]}, {"use_dora": True}],
)
def test_lora_adapters_are_diagnosed_and_repaired(pair, tmp_path, lora_options):
    defaults = {"r": 8, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    peft_model = peft.get_peft_model(tiny.loaded(pair.before), peft.LoraConfig(**(defaults | lora_options)))
    finetuned_model = tiny.speaking(peft_model, 1, 15, 1e-2)
    adapter = tmp_path / "adapter"
    finetuned_model.save_pretrained(adapter)
    diagnose_and_check_losses(pair, adapter, finetuned_model)
    if "use_dora" in lora_options:
        return

    # A repair saves a folder called "adapter" too, which must not overwrite the input.
    original_weights = (adapter / "adapter_model.safetensors").read_bytes()
    with pytest.raises(pentimento.InputError, match="adapter is or holds an input"):
        pentimento.repair_checkpoints(pair.before, adapter, pair.new, tmp_path, **SMALL_SAMPLE)
    pentimento.repair_checkpoints(pair.before, adapter, pair.new, tmp_path / "out", **SMALL_SAMPLE)
    assert (adapter / "adapter_model.safetensors").read_bytes() == original_weights
    assert not (tmp_path / "out/model/adapter_config.json").exists()

    repaired_model = tiny.loaded(tmp_path / "out/model")
    base_loss = tiny.own_loss(pair.first, pair.new)
    finetuned_gain = base_loss - tiny.own_loss(finetuned_model, pair.new)
    repaired_gain = base_loss - tiny.own_loss(repaired_model, pair.new)
    assert repaired_gain / finetuned_gain > 0.94
    assert tiny.own_loss(repaired_model, pair.old) < tiny.own_loss(finetuned_model, pair.old)


def test_a_model_with_added_tokens_is_diagnosed_and_repaired(pair, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["fresh"])
    model = copy.deepcopy(pair.second)
    model.resize_token_embeddings(len(tokenizer) + 3)
    folder = tmp_path / "after"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    diagnose_and_check_losses(pair, folder, model)

    rows = [{"text": f"fresh {tiny.words(token_ids)}"} for token_ids in tiny.chains(1, 60, 7)]
    new_data = tiny.write_rows(tmp_path / "new.jsonl", rows)
    result = pentimento.repair_checkpoints(pair.before, folder, new_data, tmp_path, **SMALL_SAMPLE)

    assert result["share"].sel(task="old") > 0.3
    assert tiny.loaded(tmp_path / "model").config.vocab_size == tiny.VOCABULARY + 4


def test_models_that_differ_in_more_than_weights_are_diagnosed_but_not_repaired(pair, tmp_path):
    folder = shutil.copytree(pair.after, tmp_path / "after")
    update_json(folder / "config.json", hidden_act="relu")

    result = diagnose_and_check_losses(pair, folder, tiny.loaded(folder))

    assert "view by block is left out" in get_warnings(result)[0]
    with pytest.raises(pentimento.InputError, match="differ in more than their weights"):
        pentimento.repair_checkpoints(pair.before, folder, pair.new, tmp_path, **SMALL_SAMPLE)


@pytest.mark.heavy
def test_real_models_from_the_hub_on_chat(tmp_path):
    """The base model has no chat template, and borrows the other's. Chat tuning must show as a gain."""
    rows = []
    for first in range(12):
        for second in range(5):
            prompt = f"What is {first} plus {second}?"
            response = f"The sum of {first} and {second} is {first + second}."
            rows.append(make_row("messages", [prompt, response]))
    data = tiny.write_rows(tmp_path / "chat.jsonl", rows)

    result = pentimento.diagnose_checkpoints("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", data)

    assert result["final_split_high"].sel(part="total") < -0.5
    assert result["targets"].item() < 16 * len(rows)


# Formats of data


@pytest.mark.parametrize("name", ["old.csv", "excel.csv", "old.tsv", "old.parquet", "old.json", "bom.jsonl"])
def test_every_file_format_gives_the_same_result(pair, diagnosis, tmp_path, name):
    table = pd.read_json(pair.old, lines=True).assign(source="x")
    path = tmp_path / name
    writers = {
        "old.csv": lambda: table.to_csv(path),
        "excel.csv": lambda: table.to_csv(path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
        "old.tsv": lambda: table.rename(columns=str.title).to_csv(path, index=False, sep="\t", encoding="utf-16"),
        "old.parquet": lambda: table.to_parquet(path),
        "old.json": lambda: table.to_json(path, orient="records", indent=2),
        "bom.jsonl": lambda: path.write_text(pair.old.read_text().replace("\n", "\r\n\r\n"), encoding="utf-8-sig"),
    }
    writers[name]()

    result = pentimento.diagnose_checkpoints(pair.before, pair.after, path)

    assert result["final_split"].values.tolist() == diagnosis["final_split"].values.tolist()


def make_row(row_format, turns):
    """Make a row from the texts of turns, which alternate between the user and the assistant."""
    if row_format == "messages":
        roles = ["user", "assistant"]
        return {"messages": [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]}
    if row_format == "sharegpt":
        roles = ["human", "gpt"]
        return {"messages": [{"from": roles[index % 2], "value": text} for index, text in enumerate(turns)]}

    prompt, response = turns
    rows = {
        "completion": {"prompt": f"{prompt} ", "completion": response},
        "rendered": {"text": f"<user> {prompt} <end> <assistant> {response} <end>"},
        "plain": {"text": f"{prompt} {response}"},
    }
    return rows[row_format]


def compute_masked_loss(model, sequences):
    """Compute the mean loss per scored token. Each sequence is a list of pairs of a text and whether it is scored."""
    tokenizer = tiny.tokenizer()
    total_loss = 0.0
    total_targets = 0
    for segments in sequences:
        input_ids = []
        labels = []
        for text, is_scored in segments:
            token_ids = tokenizer(text)["input_ids"]
            input_ids += token_ids
            labels += token_ids if is_scored else [-100] * len(token_ids)
        mean_loss = model(torch.tensor([input_ids]), labels=torch.tensor([labels])).loss.item()
        n_targets = sum(label != -100 for label in labels[1:])
        total_loss += mean_loss * n_targets
        total_targets += n_targets
    return total_loss / total_targets


@pytest.mark.parametrize("row_format", ["messages", "sharegpt", "completion"])
def test_only_responses_are_scored(pair, tmp_path, row_format):
    rows = []
    sequences = []
    for token_ids in tiny.chains(0, 60, 3):
        if row_format == "completion":
            turns = [tiny.words(turn_ids) for turn_ids in token_ids.split(12)]
            segments = [(turns[0], False), (f"{turns[1]} <end>", True)]
        else:
            turns = [tiny.words(turn_ids) for turn_ids in token_ids.split(6)]
            segments = [
                (f"<user> {turns[0]} <end> <assistant>", False),
                (f"{turns[1]} <end>", True),
                (f"<user> {turns[2]} <end> <assistant>", False),
                (f"{turns[3]} <end>", True),
            ]
        rows.append(make_row(row_format, turns))
        sequences.append(segments)

    result = pentimento.diagnose_checkpoints(pair.before, pair.after, tiny.write_rows(tmp_path / "a.jsonl", rows))

    expected = [compute_masked_loss(model, sequences) for model in (pair.first, pair.second)]
    assert get_losses(result) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("row_format", ["messages", "completion", "rendered", "plain"])
def test_only_the_loss_is_reported_if_the_base_model_does_not_chat(pair, cli, tmp_path, row_format):
    rows = []
    for token_ids in tiny.chains(1, 40, 3):
        rows.append(make_row(row_format, [tiny.words(token_ids[:6]), tiny.words(token_ids[6:])]))
    new_data = tiny.write_rows(tmp_path / "a.jsonl", rows)
    arguments = [pair.before, pair.after, "--new-data", new_data, "--old-data", pair.old, "--max-tokens", 1200]

    assert "answers" not in cli("diagnose", *arguments, "--json").json
    assert "Only this loss was checked" in cli("repair", *arguments, "--out", tmp_path).out


def test_a_text_file_is_cut_into_windows(pair, tmp_path):
    # These are the texts of `pair.old`, each of which is exactly one window long.
    path = tmp_path / "old.txt"
    path.write_text("\n".join(map(tiny.words, tiny.chains(0, 120, 1000))))

    whole_file = pentimento.diagnose_checkpoints(pair.before, pair.after, path, context=24)
    _, finetuned_loss = get_losses(whole_file)
    assert finetuned_loss == pytest.approx(tiny.own_loss(pair.second, pair.old), abs=2e-5)

    sample = pentimento.diagnose_checkpoints(pair.before, pair.after, path, **SMALL_SAMPLE)
    assert sample["documents"] == 50


# What is refused


def convert_to_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def point_index_at_pickle(folder):
    convert_to_pickle(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "pytorch_model.bin"}}))


def add_custom_code(folder):
    """Give the checkpoint its own code, which creates a file called "ran" if it is imported."""
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    update_json(folder / "config.json", model_type="mine", auto_map={"AutoConfig": "mine.Config"})


def swap_two_tokens(folder):
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace('"w1"', '"?"').replace('"w2"', '"w1"').replace('"?"', '"w2"'))


def set_a_weight_to_nan(folder):
    model = tiny.loaded(folder)
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("break_checkpoint", "message"),
    [
        (convert_to_pickle, "never opened"),
        (point_index_at_pickle, "never opened"),
        (add_custom_code, "own code is never run"),
        (swap_two_tokens, "tokenizers differ"),
        (set_a_weight_to_nan, "NaN or infinite"),
        (shutil.rmtree, "There is no folder"),
        (lambda folder: (folder / "config.json").unlink(), "not a checkpoint"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "not a readable safetensors"),
        (lambda folder: tiny.built("llama", hidden_size=16).save_pretrained(folder), "hidden_size is 32 in .* and 16"),
        (lambda folder: tiny.built("gpt2").save_pretrained(folder), "model_type is llama"),
        (lambda folder: update_json(folder / "config.json", architectures=["LlamaModel"]), "must be of one kind"),
    ],
)
def test_a_checkpoint_is_refused(pair, tmp_path, break_checkpoint, message):
    folder = shutil.copytree(pair.after, tmp_path / "after")
    break_checkpoint(folder)

    with pytest.raises(pentimento.InputError, match=message):
        pentimento.diagnose_checkpoints(pair.before, folder, pair.old)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "w1 w2 w3", "has too little data: 2 scored tokens"),
        ("a.txt", "", "a.txt"),
        ("a.jsonl", "", "a.jsonl"),
        ("a.jsonl", '{"text": "w1 w2 w3 w4"}\n' * 500, "in 1 distinct document,"),
        ("a.jsonl", '{"text": "w1"}\n{"text": w2}\n', "Line 2 is not valid JSON"),
        ("a.jsonl", '{"a": "w1", "b": "w2"}\n', "--text-column"),
        ("a.jsonl", '{"messages": [{"content": "w1"}]}\n', "each with a role"),
        ("a.parquet", "text", "a.parquet"),
        ("a.pkl", "text", "are not supported"),
    ],
    ids=range(9),
)
def test_data_is_refused(pair, cli, tmp_path, name, content, message):
    path = tmp_path / name
    path.write_text(content)

    outcome = cli("diagnose", pair.before, pair.after, "--old-data", path, "--out", tmp_path / "out")

    assert outcome.code == 2
    assert outcome.out == ""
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
    paths = {"BEFORE": pair.before, "AFTER": pair.after, "OLD": pair.old, "NEW": pair.new, "OUT": tmp_path}
    arguments = [paths.get(word, word) for word in line.split()]

    outcome = cli(*arguments)

    assert outcome.code == 2
    assert message in outcome.err
