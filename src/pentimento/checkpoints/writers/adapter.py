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
from pentimento.checkpoints.models.low_rank import FACTORS
from pentimento.checkpoints.models.placement import Placement, is_weight, skeleton, value_of
from pentimento.checkpoints.notices import Code
from pentimento.checkpoints.weights.versions import tensors_of
from pentimento.checkpoints.writers.base import Outcome, Writer
from pentimento.checkpoints.writers.folders import check_replaceable, put_in_place, save_processor
from pentimento.core import InputError, notice
from pentimento.deep.reading.state import kept_randomness

_RANKS = (40, 120, 264)
"""Sizes of the sketches that are tried. A change of a higher rank is saved whole."""
_HEADS = ("classifier", "score")
"""PEFT saves these whole by itself, for the `_CLASSIFIERS`."""
_CLASSIFIERS = ("SEQ_CLS", "TOKEN_CLS")
_COPY = ".modules_to_save.default."


class AdapterWriter(Writer):
    name, label = "adapter", "Adapter"
    gives_way = True

    def applies(self, outcome: Outcome) -> bool:
        return outcome.weights is not None and outcome.job.pair.after.adapter is not None

    def check(self, path: Path) -> None:
        check_replaceable(path)

    def write(self, outcome: Outcome, path: Path) -> None:
        """If the merged model is saved by now, a failure here is only a warning."""
        assert outcome.weights is not None
        outcome.weights.give_up()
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
            if pair.placement.low_rank:
                raise InputError(f"The repair could not be saved as an adapter. {error}") from error
            outcome.notices.append(notice(Code.NO_ADAPTER, reason=str(error)))
            outcome.unwritten.append(self.name)
        else:
            put_in_place(folder, path, work)


def _check_saved(outcome: Outcome, folder: Path) -> None:
    """Load it afresh, and hold it against the repaired weights before they were rounded."""
    pair, weights = outcome.job.pair, outcome.weights
    assert weights is not None
    saved = replace(pair, after=replace(pair.after, name="The repaired adapter", adapter=folder))
    model = saved.predictor("after", outcome.job.old[0].probe()).model
    for name, tensor in tensors_of(model).items():
        found, wanted = value_of(model, name, tensor).float().cpu(), _repaired(outcome, name)
        if update := weights.update(name):
            found, wanted = update.dense(found), update.dense(wanted)
        most = 4 * _rounding(outcome) * wanted.norm()
        if wanted.sub_(found).norm() > most:  # In place, since embeddings can be much of a small model.
            raise InputError(f"Loaded again, its {name} is not the repaired one.")


def _save(outcome: Outcome, folder: Path) -> None:
    """PEFT is given a model without weights, to say what the adapter's tensors are called."""
    pair, kind = outcome.job.pair, outcome.job.pair.new_kind
    assert pair.after.adapter is not None
    bare, theirs = replace(pair.after, adapter=None), read_json(pair.after.adapter / "adapter_config.json")
    loader, exact = kind.loader(*pair.checkpoints), Placement("cpu", torch.float32)
    base = load_model(
        bare, loader, kind.config(pair.after), pair.placement if pair.placement.low_rank else exact, ("",)
    )
    factors, whole = _differences(outcome, base)
    ranks = {name: -(-len(down) // 8) * 8 for name, (down, _) in factors.items()}
    rank = max(ranks.values(), default=8)
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=[*factors], task_type=theirs.get("task_type"))
    config.rank_pattern = config.alpha_pattern = {name: each for name, each in ranks.items() if each < rank}
    config.modules_to_save = [e for e in whole if not (config.task_type in _CLASSIFIERS and e.startswith(_HEADS))]
    base = skeleton(type(base), base.config, torch.float32)
    tuned = get_peft_model(base, config)
    for name, (down, up) in factors.items():
        layer, spare = base.get_submodule(name), ranks[name] - len(down)
        layer.lora_A["default"].weight = nn.Parameter(torch.cat([down, torch.randn(spare, down.shape[1]) / 100]))
        layer.lora_B["default"].weight = nn.Parameter(nn.functional.pad(up, (0, spare)))
    copies = (name for name, e in base.state_dict().items() if _COPY in name and e.is_floating_point())
    base.load_state_dict({e: _repaired(outcome, e.replace(_COPY, ".")) for e in copies}, strict=False, assign=True)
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
    blocks, whole = tuple(f"{name}." for name in outcome.weights.predictor.blocks), {}
    factors: dict[str, tuple[Tensor, Tensor]] = {}
    for name, tensor in base.state_dict(keep_vars=True).items():
        owner, _, part = name.rpartition(".")
        if update := outcome.weights.update(name):
            down, up = update.parted(update.reduced(_repaired(outcome, name)))
            factors |= {name.removesuffix(FACTORS): (down.T, up)} if down.numel() else {}
            continue
        if not is_weight(base, name, tensor):
            continue
        tensor, wanted = value_of(base, name, tensor).cpu(), _repaired(outcome, name)
        if torch.equal(tensor.to(outcome.job.pair.dtype).float(), wanted):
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
