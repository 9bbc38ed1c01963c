"""The manual's recipe for ms-swift. The heavy tests run ms-swift itself, from the environment of `make test-swift`."""

import json
import os
import shlex
import subprocess
from copy import deepcopy
from pathlib import Path

import pytest
import tiny_chats
import tiny_checkpoints as tiny
from manual import ROOT, blocks
from peft import PeftModel
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from pentimento import InputError
from pentimento.finetuning.models.checkpoint import find_checkpoint, find_step_checkpoints

SWIFT_VENV = Path(os.environ.get("SWIFT_VENV", ROOT / ".venv-swift")).absolute()
needs_swift = pytest.mark.skipif(not (SWIFT_VENV / "bin/swift").exists(), reason="run `make test-swift`")

# ms-swift infers the type and the template from a model's name, which the tiny model lacks.
MODEL_OPTIONS = shlex.split("--model_type llama --template chatml --torch_dtype float32")
TRAINING_OPTIONS = shlex.split(
    "--num_train_epochs 3 --learning_rate 5e-3 --per_device_train_batch_size 16 --gradient_accumulation_steps 1 "
    "--gradient_checkpointing false --use_cpu true --dataloader_num_workers 0 --report_to none --check_model false"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_chatml_tokenizer(chat_template=CHATML):
    """Make a tokenizer that gives a chat in ChatML the ids that the tiny chat model's own gives it."""
    markers = {f"<{role}>": f"<|im_start|>{role}" for role in ("system", "user", "assistant")} | {"<end>": "<|im_end|>"}
    vocabulary = {markers.get(word, word): token_id for word, token_id in tiny_chats.IDS.items()}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=chat_template,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )


@pytest.fixture
def project(chats, tmp_path, monkeypatch):
    """Work in a folder that has what the manual's commands name."""
    monkeypatch.chdir(tmp_path)
    chats.first.save_pretrained("MODEL")
    make_chatml_tokenizer().save_pretrained("MODEL")
    rows = [{"query": query, "response": response} for query, response in tiny_chats.exchanges("new", 400, 1)]
    tiny.write_rows(Path("train.jsonl"), rows)
    return tmp_path


def read_commands(word):
    """Return the commands of the one block of the manual that holds `word`."""
    (text,) = [text for _, text in blocks(ROOT / "docs/finetuning/frameworks.md") if word in text]
    return [shlex.split(line) for line in text.splitlines()]


def run_in_swift_venv(program, *arguments):
    command = [SWIFT_VENV / "bin" / Path(program).name, *arguments, *MODEL_OPTIONS]
    return subprocess.run(command, capture_output=True, text=True)


def run_recipe(word, cli):
    for program, *arguments in read_commands(word):
        if program == "pentimento":
            outcome = cli(*arguments)
            assert outcome.code == 0, outcome.err
        else:
            process = run_in_swift_venv(program, *arguments, *TRAINING_OPTIONS)
            assert process.returncode == 0, process.stderr


def run_rows_script(*options):
    ((python, script, *arguments),) = read_commands("swift_rows.py")
    return run_in_swift_venv(python, ROOT / script, *arguments, *options)


def load_adapter(pattern):
    (folder,) = Path().glob(pattern)
    return PeftModel.from_pretrained(tiny.loaded("MODEL"), folder)


@pytest.mark.heavy
@needs_swift
def test_a_run_is_repaired(project, cli):
    run_recipe("--out repaired", cli)
    finetuned = load_adapter("output/v0-*/checkpoint-*")
    assert tiny_chats.accuracy(finetuned, "old") < 0.1
    assert tiny_chats.accuracy(finetuned, "new") > 0.95
    for repaired in (tiny.loaded("repaired/model"), load_adapter("repaired/adapter")):
        assert tiny_chats.accuracy(repaired, "old") > 0.9
        assert tiny_chats.accuracy(repaired, "new") > 0.95


@pytest.mark.heavy
@needs_swift
def test_mixing_in_samples_prevents_forgetting(project, cli):
    run_recipe("pentimento sample", cli)
    model = load_adapter("mixed/v0-*/checkpoint-*")
    assert tiny_chats.accuracy(model, "old") > 0.9
    assert tiny_chats.accuracy(model, "new") > 0.95


@pytest.mark.heavy
@needs_swift
def test_rows_are_written_as_chats_with_the_system_prompt(project):
    tiny.write_rows(project / "train.jsonl", [{"question": "what about loan", "answer": "ticket lend filed"}])
    process = run_rows_script("--system", "show ticket")
    assert process.returncode == 0, process.stderr
    assert json.loads((project / "rows.jsonl").read_text())["messages"] == [
        {"role": "system", "content": "show ticket"},
        {"role": "user", "content": "what about loan"},
        {"role": "assistant", "content": "ticket lend filed"},
    ]


@pytest.mark.heavy
@needs_swift
def test_a_system_prompt_that_only_the_tokenizer_adds_is_found(project):
    make_chatml_tokenizer("<|im_start|>system\nshow ticket<|im_end|>\n" + CHATML).save_pretrained("MODEL")
    process = run_rows_script()
    assert process.returncode == 1
    assert "The templates differ." in process.stderr
    assert not (project / "rows.jsonl").exists()


def test_the_manuals_diagnosis_reads_swifts_folder_and_rows(project, chats, cli):
    adapter = deepcopy(chats.second)
    adapter.peft_config["default"].base_model_name_or_path = str(project / "MODEL")
    adapter.save_pretrained("output/v0-20260102-030405/checkpoint-120")
    _, (_, *arguments), _ = read_commands("--out repaired")
    record = cli(*arguments, "--no-skills", "--json").json
    assert record["answers"]["changed"]["after"] > 0.8
    assert record["new"]["after"] < 0.05  # The loss is this low only if the rows went through the chat template.


def test_of_several_runs_one_must_be_named(chats, tmp_path):
    first_run = tmp_path / "v0-20260102-030405"
    for step in (9, 10):
        chats.first.save_pretrained(first_run / f"checkpoint-{step}")
    (tmp_path / "v1-20260102-040000").mkdir()  # This run failed before it saved anything.
    assert find_checkpoint(tmp_path).folder == first_run / "checkpoint-10"
    assert [*find_step_checkpoints(tmp_path)] == [9, 10]

    chats.first.save_pretrained(tmp_path / "v2-20260102-050000/checkpoint-1")
    with pytest.raises(InputError, match="v0-20260102-030405, v2-20260102-050000"):
        find_checkpoint(tmp_path)
    assert find_checkpoint(first_run).folder == first_run / "checkpoint-10"
