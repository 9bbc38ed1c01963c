"""Check that the diagnosis raises no alarm over 20 models that have only been saved again, rounded or nudged.

    python -m benchmarks.assistants.controls FOLDER

FOLDER is what `finetunes.py` made. Each base model's half of the diagnosis is run once, for all its controls.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.assistants.diagnosis import load_or_compute
from benchmarks.assistants.finetunes import LARGER, TAUGHT, make_lora
from pentimento.cli.allocator import keep_freed_memory
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.judge import EvalOptions
from pentimento.finetuning.config import DiagnosisConfig
from pentimento.finetuning.diagnose_responses import ResponseDiagnosis
from pentimento.finetuning.pair import CheckpointPair, Job
from pentimento.finetuning.report.gate import describe_failures
from pentimento.finetuning.report.skills import build_response_parts

GATE_LIMIT = 0.05


def change_matrices(change):
    """Make a control that changes each matrix of the blocks."""

    @torch.no_grad()
    def apply(model):
        for weight in model.model.layers.parameters():
            if weight.ndim == 2:
                weight.copy_(change(weight))
        return model

    return apply


def round_to_int8(group_size):
    def change(weight):
        groups = weight.view(-1, group_size or weight.shape[1])
        steps = groups.abs().amax(1, keepdim=True) / 127
        return ((groups / steps).round() * steps).view_as(weight)

    return change_matrices(change)


def add_noise(share, seed):
    generator = torch.Generator().manual_seed(seed)
    return change_matrices(lambda weight: weight * (1 + share * torch.randn(weight.shape, generator=generator)))


def apply_a_hundredth(adapter):
    def apply(model):
        model = PeftModel.from_pretrained(model, adapter)
        for module in model.modules():
            if hasattr(module, "scale_layer"):
                module.scale_layer(0.01)
        return model.merge_and_unload()

    return apply


def list_controls(folder):
    """For each base model, its controls by name. Each takes that model, and returns the one to save."""
    small = {
        "saved again": lambda model: model,
        "bfloat16": lambda model: model.bfloat16(),
        "float16": lambda model: model.half(),
        "an untrained adapter": lambda model: get_peft_model(model, make_lora()),
        "int8 by row": round_to_int8(None),
        "int8 in groups of 32": round_to_int8(32),
    }
    small |= {
        f"noise of {share:.1%}, seed {seed}": add_noise(share, seed) for share in (0.003, 0.01) for seed in range(4)
    }
    for name in ("assistant", "dpo"):
        small[f"a hundredth of {name}"] = apply_a_hundredth(folder / name / "after")
    small["int8 in groups of 64"] = round_to_int8(64)
    small["int8 by row, in bfloat16"] = lambda model: round_to_int8(None)(model).bfloat16()
    small["noise of 1.0%, in bfloat16"] = lambda model: add_noise(0.01, 4)(model).bfloat16()
    return {str(folder / TAUGHT): small, LARGER: {"360M, int8 in groups of 32": round_to_int8(32)}}


def make_job(base, after, cache):
    pair = CheckpointPair.find(base, after, "cpu")
    return Job(pair, [], [], pair.kind.make_data_config(list(pair.configs), seed=0), cache, None)


@functools.cache
def diagnose_base(base, cache):
    return ResponseDiagnosis.run_base_model(make_job(base, base, cache), EvalOptions(), DiagnosisConfig(), lambda: None)


def run_control(base, change, cache):
    with tempfile.TemporaryDirectory() as folder:
        change(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)).save_pretrained(folder)
        AutoTokenizer.from_pretrained(base).save_pretrained(folder)
        job = make_job(base, folder, cache)
        result = diagnose_base(base, cache).run_finetuned_model(job, DiskCache(Path(folder) / "cache"), is_brief=False)
    verdicts = result["skill_verdict"].sel(setting="alone", model="after").to_series()
    changes = [change for part in build_response_parts(result) for change in part.changes("after")]
    before, after = result["skill_response"].values
    return {
        "responses that differ": int((before != after).sum()),
        "largest fall": round(float(result["skill_loss"].max()), 3),
        "verdicts": verdicts[~verdicts.isin(["kept", "not applicable"])].to_dict(),
        "gate": describe_failures(changes, GATE_LIMIT),
        "gate at 0": describe_failures(changes, 0),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--start", type=int, default=0, help="the number of controls to skip")
    options = parser.parse_args()
    folder = options.folder.resolve()
    keep_freed_memory()
    controls = [(base, *control) for base, by_name in list_controls(folder).items() for control in by_name.items()]
    for base, name, change in controls[options.start :]:
        cache = DiskCache(folder / "controls" / f"cache of {Path(base).name}")
        run = functools.partial(run_control, base, change, cache)
        print(name, json.dumps(load_or_compute(folder / "controls" / f"{name}.json", run)), flush=True)
