"""The repaired model as an ordinary checkpoint, with the fine-tuned model's config, precision and processor."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.folders import Checkpoint
from pentimento.finetuning.models.loading import silence_libraries
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.shards import restore_unchanged
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.save.base import Outcome, Writer
from pentimento.finetuning.save.folders import save_processor

_GENERATION, _CHECKED = "generation_config.json", 64


class ModelWriter(Writer):
    name, label = "model", "Model"

    def applies(self, outcome: Outcome) -> bool:
        return outcome.weights is not None and not outcome.job.pair.placement.low_rank

    def write(self, outcome: Outcome, path: Path) -> None:
        """The model in memory is given up, so that the saved one can be loaded and held against what was scored."""
        assert outcome.weights is not None
        pair, predictor = outcome.job.pair, outcome.weights.predictor
        batches = [each.probe_batch() for each in (*outcome.job.old, *outcome.job.new)]
        scored = _logits(predictor, batches[-1:] if pair.turned else batches)
        outcome.weights.cast(outcome.precision)
        try:
            with silence_libraries():
                _save_weights(predictor, pair.after, outcome.job.new[0].stops, path)
                save_processor(pair, path)
        except SafetensorError as error:
            raise OSError(f"The model could not be written in {path}: {error}") from error
        outcome.weights.give_up()
        if pair.dtype != torch.float32:
            restore_unchanged(path, pair.after.folder, pair.dtype)
        _check_saved(pair, path, batches, scored)


def _save_weights(predictor: Predictor, tuned: Checkpoint, stops: Sequence[int], folder: Path) -> None:
    """Transformers refuses to save settings for generation that it loads without complaint, so those go around it."""
    if not (model := predictor.model).can_generate():
        predictor.save(folder)
        return
    own, model.generation_config = model.generation_config, GenerationConfig()
    if tuned.adapter and (tuned.adapter / _GENERATION).exists():
        own = GenerationConfig.from_pretrained(tuned.adapter)
    ends = [own.eos_token_id] if isinstance(own.eos_token_id, int) else own.eos_token_id or []
    if more := [each for each in dict.fromkeys(stops) if each not in ends]:
        own.eos_token_id, own._from_model_config = [*ends, *more], False
    predictor.save(folder)
    own.to_json_file(folder / _GENERATION)


@torch.no_grad()
def _logits(predictor: Predictor, batches: Sequence[Batch]) -> Tensor:
    return torch.cat([predictor.head.logits(predictor.hidden_states(each)[-_CHECKED:]).cpu() for each in batches])


def _check_saved(pair: CheckpointPair, folder: Path, batches: Sequence[Batch], scored: Tensor) -> None:
    saved = replace(pair, after=Checkpoint("The repaired model", folder, None))
    found = _logits(saved.predictor("after", batches[0]), batches[-1:] if pair.turned else batches)
    rounding = max(1e-4, 4 * torch.finfo(pair.dtype).eps) * scored.norm()
    templates = [getattr(each.preprocessing["after"].processor, "chat_template", None) for each in (pair, saved)]
    if found.shape != scored.shape or not (found - scored).norm() <= rounding or templates[0] != templates[1]:
        raise InputError("Loaded again, the repaired model is not the one that was scored, so it was not kept.")
