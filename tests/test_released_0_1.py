"""What the release 6ce9a07 stored. `stored/6ce9a07.tar.xz` never changes.

It holds a result of each mode, with its heads or map; a run's folder; the summaries that the release gave for those;
and a tiny chat model, with what `protect` had written when its run was killed after step 5.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from protected import trainer_for
from safetensors.numpy import load_file

import pentimento
from pentimento.integrations.transformers import protect

ARCHIVE = Path(__file__).parent / "stored/6ce9a07.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    SUMMARIES = json.load(archive.extractfile("summaries.json"))


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", SUMMARIES["results"])
def test_a_result_opens_with_its_numbers_and_its_report(name):
    result = pentimento.load_result(f"results/{name}/result.nc")
    assert SUMMARIES["results"][name].items() <= pentimento.summary(result).items()
    pentimento.write_report(result, "report.html")
    assert "What to do next" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["run-repair", "shared-repair"])
def test_heads_are_saved_from_a_stored_result_as_they_were(name):
    pentimento.save_heads(pentimento.load_result(f"results/{name}/result.nc"), "heads.safetensors")
    np.testing.assert_equal(load_file("heads.safetensors"), load_file(f"results/{name}/heads.safetensors"))


def test_a_runs_folder_gives_the_same_diagnosis():
    summary = pentimento.summary(pentimento.diagnose("recorded", repair=False))
    assert {key: summary[key] for key in SUMMARIES["recorded"]} == pytest.approx(SUMMARIES["recorded"], abs=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:peft", "ignore:Drift ended")
@pytest.mark.filterwarnings("error:The samples or the old data")
def test_a_protected_run_resumes_with_its_own_samples():
    samples = Path("trainer/replay.jsonl").read_bytes()
    state = json.loads(Path("trainer/checkpoint-5/trainer_state.json").read_text())
    trainer = trainer_for(Path("base"), Path("trainer"), True, max_steps=12)
    protect(trainer)
    trainer.train(resume_from_checkpoint=True)
    assert Path("trainer/_pentimento/replay.jsonl").read_bytes() == samples
    assert not Path("trainer/replay.jsonl").exists()
    replayed_before = state["stateful_callbacks"]["pentimento.protect"]["progress"]["steps"]
    assert replayed_before == 5
    assert trainer.state.log_history[-1]["protection_replay_steps"] > 12 - 5
