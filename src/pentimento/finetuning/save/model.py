"""Save the repaired model as an ordinary checkpoint, with the fine-tuned model's config, precision and processor."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig

from pentimento.common import InputError
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.checkpoint import Checkpoint
from pentimento.finetuning.models.generation_config import add_eos_tokens, load_generation_config
from pentimento.finetuning.models.loading import silence_libraries
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.tensor_files import restore_unchanged_tensors
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.save.processor import save_processor
from pentimento.finetuning.save.writers import Outcome, Writer

_GENERATION_CONFIG_NAME = "generation_config.json"
"""The file in which Transformers keeps the settings for generation."""

_N_CHECKED_POSITIONS = 64
"""How many positions of each batch are compared after reloading. Each has logits over the whole vocabulary."""

_TOLERANCE_IN_EPS = 4
"""The relative difference that rounding may cause in the logits, in multiples of the dtype's machine epsilon."""

_MIN_TOLERANCE = 1e-4
"""The relative difference that is allowed in any dtype. In float32, errors add up to far more than one epsilon."""


class ModelWriter(Writer):
    """The writer of the repaired model."""

    name = "model"
    label = "Model"

    def applies(self, outcome: Outcome) -> bool:
        return outcome.weights is not None and not outcome.job.pair.placement.keep_lora_unmerged

    def write(self, outcome: Outcome, path: Path) -> None:
        """Save the model, free it, and check that the saved one gives the same logits when it is loaded."""
        weights = outcome.weights
        assert weights is not None
        job = outcome.job
        pair = job.pair

        batches = [corpus.make_trial_batch() for corpus in (*job.old_data, *job.new_data)]
        # If fine-tuning put on a head of another kind, that head can read only the new data.
        checked_batches = batches[-1:] if pair.head_type_changed else batches
        expected_logits = _compute_logits(weights.predictor, checked_batches)

        weights.cast(outcome.precision)
        try:
            with silence_libraries():
                _save_weights(weights.predictor, pair.after, job.new_data[0].stop_token_ids, path)
                save_processor(pair, path)
        except SafetensorError as error:
            raise OSError(f"The model could not be written in {path}: {error}") from error
        weights.free_model()
        if pair.dtype != torch.float32:
            restore_unchanged_tensors(path, pair.after.folder, pair.dtype)

        saved_pair = replace(pair, after=Checkpoint("The repaired model", path, None))
        logits = _compute_logits(saved_pair.load_predictor("after", batches[0]), checked_batches)
        has_same_template = _get_chat_template(saved_pair) == _get_chat_template(pair)
        if not (_are_close(logits, expected_logits, pair.dtype) and has_same_template):
            raise InputError(
                "After reloading, the repaired model differs from the one that was scored, so it was not kept."
            )


def _save_weights(predictor: Predictor, finetuned: Checkpoint, stop_token_ids: Sequence[int], folder: Path) -> None:
    """Save the model with its generation config, which is made to stop at the tokens that end the new data's turns."""
    model = predictor.model
    if not model.can_generate():
        predictor.save(folder)
        return

    generation_config = add_eos_tokens(load_generation_config(finetuned), stop_token_ids)

    # Transformers refuses to save some generation configs that it loads without complaint. So the model is saved with
    # the default one, and that file is then overwritten.
    model.generation_config = GenerationConfig()
    predictor.save(folder)
    generation_config.to_json_file(folder / _GENERATION_CONFIG_NAME)


@torch.no_grad()
def _compute_logits(predictor: Predictor, batches: Sequence[Batch]) -> Tensor:
    """Compute the logits at the last scored positions of each batch, on the CPU."""
    logits = []
    for batch in batches:
        hidden_states = predictor.hidden_states(batch)[-_N_CHECKED_POSITIONS:]
        logits.append(predictor.head.logits(hidden_states).cpu())
    return torch.cat(logits)


def _are_close(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Tell whether the logits differ by no more than rounding in `dtype` explains. NaN is never close."""
    if logits.shape != expected.shape:
        return False
    tolerance = max(_MIN_TOLERANCE, _TOLERANCE_IN_EPS * torch.finfo(dtype).eps)
    return bool((logits - expected).norm() <= tolerance * expected.norm())


def _get_chat_template(pair: CheckpointPair) -> Any:
    return getattr(pair.preprocessing["after"].processor, "chat_template", None)
