"""The repair as a LoRA adapter, for the base that the fine-tuned adapter was made for.

What a block's linear layer differs by from the base is factorised. Any other layer that differs is saved whole.
"""

import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pentimento.checkpoints.models.folders import read_json
from pentimento.checkpoints.models.loading import load_model, quietly, release
from pentimento.checkpoints.writers.base import Outcome, Writer
from pentimento.checkpoints.writers.folders import check_replaceable, put_in_place, save_processor
from pentimento.core import Code, InputError, notice
from pentimento.deep.reading.state import kept_randomness

_RANKS = (40, 120, 264)
"""Sizes of the sketches that are tried. A change of a higher rank is saved whole."""
_HEADS = ("classifier", "score")
"""PEFT saves these whole by itself, for a classifier of texts."""


class AdapterWriter(Writer):
    name, label = "adapter", "Adapter"
    gives_way = True

    def applies(self, outcome: Outcome) -> bool:
        return outcome.weights is not None and outcome.job.pair.after.adapter is not None

    def write(self, outcome: Outcome, path: Path) -> None:
        """The merged model is saved by now, so a failure here is only a warning."""
        pair, work, folder = outcome.job.pair, outcome.job.work, (outcome.job.work / "adapter").folder
        work.discard("adapter")
        try:
            if any(each.resolve().is_relative_to(path.resolve()) for each in pair.before.folders + pair.after.folders):
                raise InputError(f"{path} is an input, and was left as it is. Choose another folder.")
            check_replaceable(path)
            shutil.rmtree(path, ignore_errors=True)  # An earlier repair's would pass for this one's.
            with quietly(), kept_randomness(), warnings.catch_warnings(action="ignore"), torch.no_grad():
                torch.manual_seed(0)
                _save(outcome, folder)
            release()
            _check_saved(outcome, folder)
        except ValueError as error:
            outcome.notices.append(notice(Code.NO_ADAPTER, reason=str(error)))
            outcome.unwritten.append(self.name)
        else:
            put_in_place(folder, path, work)


def _check_saved(outcome: Outcome, folder: Path) -> None:
    """Load it afresh, and hold it against the repaired weights before they were rounded."""
    pair = outcome.job.pair
    saved = replace(pair, after=replace(pair.after, name="The repaired adapter", adapter=folder), device="cpu")
    for name, tensor in saved.load("after").state_dict().items():
        wanted = _repaired(outcome, name) if tensor.is_floating_point() else tensor
        if (tensor - wanted).float().norm() > 4 * _rounding(outcome) * wanted.float().norm():
            raise InputError(f"Loaded again, its {name} is not the repaired one.")


def _save(outcome: Outcome, folder: Path) -> None:
    pair, kind = outcome.job.pair, outcome.job.pair.kind
    assert pair.after.adapter is not None
    bare, theirs = replace(pair.after, adapter=None), read_json(pair.after.adapter / "adapter_config.json")
    base = load_model(bare, kind.loader(*pair.checkpoints), kind.config(pair.after), torch.float32, ("",))
    factors, whole = _differences(outcome, base)
    ranks = {name: -(-len(down) // 8) * 8 for name, (down, _) in factors.items()}
    rank = max(ranks.values(), default=8)
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=[*factors], task_type=theirs.get("task_type"))
    config.rank_pattern = config.alpha_pattern = {name: each for name, each in ranks.items() if each < rank}
    config.modules_to_save = [each for each in whole if not (config.task_type == "SEQ_CLS" and each.startswith(_HEADS))]
    tuned = get_peft_model(base, config)
    for name, (down, up) in factors.items():
        layer = base.get_submodule(name)
        layer.lora_A["default"].weight[: len(down)], layer.lora_B["default"].weight[:, : len(down)] = down, up
    for name, tensor in base.state_dict(keep_vars=True).items():
        if ".modules_to_save.default." in name and tensor.is_floating_point():
            tensor.copy_(_repaired(outcome, name.replace(".modules_to_save.default", "")))
    own = tuned.peft_config["default"]
    own.base_model_name_or_path, own.revision = theirs.get("base_model_name_or_path"), theirs.get("revision")
    tuned.save_pretrained(str(folder), save_embedding_layers=False)
    save_processor(pair, folder)
    for name in ("config.json", "generation_config.json"):
        if (pair.after.adapter / name).exists():
            shutil.copyfile(pair.after.adapter / name, folder / name)


def _differences(outcome: Outcome, base: Any) -> tuple[dict[str, tuple[Tensor, Tensor]], list[str]]:
    """LoRA's A and B for some layers, and the names of the others that differ."""
    assert outcome.weights is not None
    blocks, factors, whole = tuple(f"{name}." for name in outcome.weights.predictor.blocks), {}, {}
    for name, tensor in base.state_dict().items():
        owner, _, part = name.rpartition(".")
        if not tensor.is_floating_point() or torch.equal(
            tensor.to(outcome.job.pair.dtype).float(), wanted := _repaired(outcome, name)
        ):
            continue
        layer, found = base.get_submodule(owner), None
        if part == "weight" and name.startswith(blocks) and type(layer) in (nn.Linear, Conv1D):
            change = (wanted - tensor).T if isinstance(layer, Conv1D) else wanted - tensor
            found = _factorised(change, _rounding(outcome) * float(wanted.norm()))
        if found:
            factors[owner] = found
        else:
            whole[owner] = name.startswith(blocks) and tensor.ndim > 1
    if count := sum(whole.values()):
        outcome.notices.append(notice(Code.LARGE_ADAPTER, count=count))
    return {name: each for name, each in factors.items() if name not in whole}, [*whole]


def _factorised(change: Tensor, tolerance: float) -> tuple[Tensor, Tensor] | None:
    """A and B whose product is the change, but for rounding errors whose norm is at most `tolerance`.

    Such errors are spread evenly over all directions, so only what stands out from them is kept.
    """
    noise = tolerance * sum(each**-0.5 for each in change.shape)
    for size in (min(each, *change.shape) for each in _RANKS):
        left, values, right = torch.svd_lowrank(change, size, niter=2)
        if values[-1] <= noise or size == min(change.shape):
            rank = max(int((values > noise).sum()), 1)
            return (right * values.sqrt())[:, :rank].T, (left * values.sqrt())[:, :rank]
    return None


def _repaired(outcome: Outcome, name: str) -> Tensor:
    assert outcome.weights is not None
    return outcome.weights.blended(outcome.blend, name)


def _rounding(outcome: Outcome) -> float:
    """Relative to a tensor's norm."""
    return max(torch.finfo(outcome.job.pair.dtype).eps / 2, 3e-5)
