"""The repair as a LoRA adapter, for the base that the fine-tuned adapter was made for.

What a block's linear layer differs by from the base is factorised. Any other layer that differs is saved whole.
"""

import json
import math
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pentimento.common import InputError, notice
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.finetuning.models.folders import Checkpoint, read_json
from pentimento.finetuning.models.loading import load_model, release_model, silence_libraries
from pentimento.finetuning.models.low_rank import FACTORS
from pentimento.finetuning.models.placement import Placement, is_weight, skeleton, value_of
from pentimento.finetuning.models.weights import tensors_of
from pentimento.finetuning.notices import Code
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.save.base import Outcome, Writer
from pentimento.finetuning.save.folders import save_processor

_RANKS = (40, 120, 264)
"""Sizes of the sketches that are tried. A change of a higher rank is saved whole."""
_RANK_STEP = 8
_HEADS = ("classifier", "score")
"""PEFT saves these whole by itself, for the `_CLASSIFIERS`."""
_CLASSIFIERS = ("SEQ_CLS", "TOKEN_CLS")
_COPY = ".modules_to_save.default."


class AdapterWriter(Writer):
    name, label = "adapter", "Adapter"

    def may_write(self, kind: str, pair: CheckpointPair) -> bool:
        return kind == "checkpoint_repair" and pair.after.adapter is not None

    def applies(self, outcome: Outcome) -> bool:
        return outcome.weights is not None and outcome.job.pair.after.adapter is not None

    def write(self, outcome: Outcome, path: Path) -> None:
        """If the merged model is saved by now, a failure here is only a warning."""
        assert outcome.weights is not None
        outcome.weights.give_up()
        try:
            with silence_libraries(), preserve_rng_state(), warnings.catch_warnings(action="ignore"), torch.no_grad():
                torch.manual_seed(0)
                _save(outcome, path)
            release_model()
            _check_saved(outcome, path)
        except ValueError as error:
            if outcome.job.pair.placement.low_rank:
                raise InputError(f"The repair could not be saved as an adapter. {error}") from error
            outcome.notices.append(notice(Code.NO_ADAPTER, reason=str(error)))
            shutil.rmtree(path, ignore_errors=True)


def _check_saved(outcome: Outcome, folder: Path) -> None:
    """Load it afresh, and hold it against the repaired weights before they were rounded."""
    pair, weights = outcome.job.pair, outcome.weights
    assert weights is not None
    saved = replace(pair, after=replace(pair.after, name="The repaired adapter", adapter=folder))
    model = saved.predictor("after", outcome.job.old[0].probe_batch()).model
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
    assert outcome.weights is not None
    bare, theirs = replace(pair.after, adapter=None), read_json(pair.after.adapter / "adapter_config.json")
    loader, exact = kind.loader(*pair.checkpoints), Placement("cpu", torch.float32)
    base = load_model(
        bare, loader, kind.config(pair.after), pair.placement if pair.placement.low_rank else exact, ("",)
    )
    factors, whole = _differences(outcome, base)
    rank = _common_rank([len(down) for down, _ in factors.values()], outcome.weights.max_rank)
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=[*factors], task_type=theirs.get("task_type"))
    config.modules_to_save = [e for e in whole if not (config.task_type in _CLASSIFIERS and e.startswith(_HEADS))]
    base_name, revision = _name_on_the_hub(pair.after)
    base.config.name_or_path = base_name  # PEFT writes this in the adapter's config and in its card.
    base = skeleton(type(base), base.config, torch.float32)
    tuned = get_peft_model(base, config)
    for name, (down, up) in factors.items():
        layer, spare = base.get_submodule(name), rank - len(down)
        layer.lora_A["default"].weight = nn.Parameter(torch.cat([down, torch.randn(spare, down.shape[1]) / 100]))
        layer.lora_B["default"].weight = nn.Parameter(nn.functional.pad(up, (0, spare)))
    copies = (name for name, e in base.state_dict().items() if _COPY in name and e.is_floating_point())
    base.load_state_dict({e: _repaired(outcome, e.replace(_COPY, ".")) for e in copies}, strict=False, assign=True)
    tuned.peft_config["default"].revision = revision
    tuned.save_pretrained(str(folder), save_embedding_layers=False)
    if not base_name:
        _write_plain_card(folder)
    save_processor(pair, folder)
    for name in ("config.json", "generation_config.json"):
        if (pair.after.adapter / name).exists():
            content = read_json(pair.after.adapter / name)
            content.pop("_name_or_path", None)
            (folder / name).write_text(json.dumps(content, indent=2))


def _common_rank(ranks: list[int], cap: int | None) -> int:
    """Choose one rank for all layers, since servers differ in how they scale a layer that has its own."""
    rounded = _RANK_STEP * math.ceil(max(ranks, default=1) / _RANK_STEP)
    return min(rounded, cap or rounded)


def _name_on_the_hub(tuned: Checkpoint) -> tuple[str, str | None]:
    """Give the name and revision of an adapter's base. A local folder has the empty name, since its path is private."""
    assert tuned.adapter is not None
    repository = tuned.folder.parent.parent.name
    if tuned.folder.parent.name != "snapshots" or not repository.startswith("models--"):
        return "", None
    name = repository.removeprefix("models--").replace("--", "/")
    main = tuned.folder.parent.parent / "refs/main"
    is_main = main.exists() and main.read_text().strip() == tuned.folder.name
    was_pinned = read_json(tuned.adapter / "adapter_config.json").get("revision")
    return name, None if is_main and not was_pinned else tuned.folder.name


def _write_plain_card(folder: Path) -> None:
    """Take the empty name of the base out of PEFT's model card, since the hub would reject it."""
    card = ModelCard.load(folder / "README.md")
    card.data.base_model = None
    card.data.tags = [tag for tag in card.data.tags or () if not tag.startswith("base_model:")]
    card.save(folder / "README.md")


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
            down, up = found
            factors[owner] = down[: outcome.weights.max_rank], up[:, : outcome.weights.max_rank]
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
    return outcome.weights.as_saved(outcome.blend, name)


def _rounding(outcome: Outcome) -> float:
    """Relative to a tensor's norm."""
    return max(torch.finfo(outcome.job.pair.dtype).eps / 2, 3e-5)
