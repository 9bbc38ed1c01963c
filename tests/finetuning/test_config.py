"""Configs are checked, reach the computation, and are saved with the result."""

import dataclasses
import inspect
import subprocess
import sys

import numpy as np
import pytest
from protected import trainer_for

import pentimento
import pentimento.finetuning
from pentimento import InputError
from pentimento.common.results import get_settings
from pentimento.finetuning import (
    ChatRepairConfig,
    DiagnosisConfig,
    JudgeConfig,
    LossConfig,
    PromptConfig,
    ProtectConfig,
    RegMeanConfig,
    RepairConfig,
    SelectionConfig,
)
from pentimento.integrations.transformers import protect


@pytest.mark.parametrize("name", pentimento.finetuning.__all__)
def test_every_field_is_documented_and_refuses_what_is_not_a_value(name):
    config_class = getattr(pentimento.finetuning, name)
    lines = inspect.getdoc(config_class).partition("Attributes:")[2].splitlines()
    documented = [word for line in lines if line[4:5].strip() for word in line.partition(":")[0].strip().split(", ")]
    fields = [field.name for field in dataclasses.fields(config_class)]
    assert sorted(documented) == sorted(fields)
    for field in fields:
        for value in (-1, float("nan"), float("inf"), "1", True, {}):
            with pytest.raises(InputError, match=f"{name}.{field} must be"):
                config_class(**{field: value})


def test_numpy_numbers_are_stored_as_plain_ones_and_fractions_are_not_counts():
    assert type(ProtectConfig(top_k=np.int64(8)).top_k) is int
    assert LossConfig(max_log_odds=None).max_log_odds is None
    with pytest.raises(InputError, match="whole number"):
        ProtectConfig(top_k=8.5)
    with pytest.raises(InputError, match="in each of the train, validation and test"):
        ChatRepairConfig(validation_share=0.5, test_share=0.5)


def test_another_commands_config_is_refused_before_any_model_is_looked_for(tmp_path):
    with pytest.raises(InputError, match="config must be an instance of RepairConfig"):
        pentimento.repair_checkpoints("no", "models", [{"text": "a"}], tmp_path, config=DiagnosisConfig())


def test_a_repair_follows_its_config_and_saves_it(pair, tmp_path):
    """With no weight on old inputs and all other layers kept, RegMean gives the fine-tuned model back."""
    config = RepairConfig(
        regmean=RegMeanConfig(old_weight=0, other_share=1), selection=SelectionConfig(enough_recovered=0)
    )
    result = pentimento.repair_checkpoints(
        pair.before, pair.after, pair.new, tmp_path, old_data=pair.old, max_tokens=1500, context=24, config=config
    )
    tried = result["tried"].to_pandas()
    assert tried.loc["RegMean"].tolist() == pytest.approx(tried.loc["the fine-tuned model"].tolist(), abs=0.01)
    assert "RegMean and distillation" not in tried.index
    assert get_settings(result)["config"] == dataclasses.asdict(config)


def test_diagnose_and_repair_judge_the_same_prompts_alike(chats, tmp_path):
    judge = JudgeConfig(max_new_tokens=3)
    given = {"new_data": chats.new, "out": tmp_path}
    repair = pentimento.repair_checkpoints(chats.before, chats.after, **given, config=RepairConfig(judge=judge))
    repair = repair.isel(asked=repair["conversation"] == "user: " + repair["request"].astype(object))
    assert repair.sizes["asked"] > 10
    questions = [{"question": prompt} for prompt in repair["request"].values]
    config = DiagnosisConfig(judge=judge)
    diagnosis = pentimento.diagnose_checkpoints(
        chats.before, chats.after, new_data=chats.new, questions=questions, config=config
    )
    tested = diagnosis.isel(asked=diagnosis["request_file"] != "")
    assert tested["request"].values.tolist() == repair["request"].values.tolist()
    assert set(tested["answer_tokens"].values) == {3}
    for name in ("said", "right", "formed"):
        np.testing.assert_array_equal(tested[name], repair[name].sel(model=["before", "after"]))


def test_protect_follows_its_config_and_saves_it(chats, tmp_path):
    protect(trainer_for(chats.before, tmp_path, False))
    config = ProtectConfig(replay_every=3, prompts=PromptConfig(in_domain_share=0))
    trainer = trainer_for(chats.before, tmp_path, False)
    protect(trainer, drift=1, config=config)
    trainer.train()
    assert '"near"' not in (tmp_path / "_pentimento/replay.jsonl").read_text()
    assert trainer.state.log_history[-1]["protection_replay_steps"] == 4  # Of 12.
    assert trainer.state.stateful_callbacks["pentimento.protect"]["config"] == dataclasses.asdict(config)


WITHOUT_OTHER_LIBRARIES = """
import importlib.machinery as machinery
missing = {"jiwer", "sacrebleu", "seqeval", "soundfile", "sentence_transformers"}
find = machinery.PathFinder.find_spec
machinery.PathFinder.find_spec = lambda name, *rest: None if name in missing else find(name, *rest)
from pentimento.cli.main import main
main()
"""


def test_a_chat_repair_needs_no_library_for_speech_translation_or_embedders(chats, tmp_path):
    arguments = ["repair", chats.before, chats.after, "--new-data", chats.new, "--out", tmp_path]
    done = subprocess.run([sys.executable, "-c", WITHOUT_OTHER_LIBRARIES, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert (tmp_path / "model/model.safetensors").exists()
