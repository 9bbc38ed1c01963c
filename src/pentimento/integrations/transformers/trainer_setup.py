"""Inspect a trainer before it is protected: refuse what cannot work, and read what it will train on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import Trainer

from pentimento.common import InputError
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.finetuning.data.conversations import CHAT_IMAGE_COLUMNS
from pentimento.finetuning.models.generation import TokenIds
from pentimento.finetuning.models.hooks import MODEL_ERRORS
from pentimento.finetuning.protect import TrainingRun
from pentimento.integrations.transformers.streams import peek_training_rows
from pentimento.integrations.transformers.trainers import check_not_sharded, get_base_model, unwrap_model_for_eval

# The most of the training data that is read before training.
_MAX_ROWS = 512
_MAX_TOKENS = 131_072

_last_output_dirs: WeakKeyDictionary[Any, Path] = WeakKeyDictionary()


def check_can_protect(trainer: Any) -> None:
    """Refuse a trainer in which replay cannot work."""
    if not isinstance(trainer, Trainer):
        raise InputError(f"protect takes a Trainer of Transformers or TRL, not {type(trainer).__name__}.")
    obstacle = _find_obstacle(trainer)
    if obstacle:
        raise InputError(f"This trainer cannot be protected. {obstacle}")
    check_not_sharded(trainer)


def _find_obstacle(trainer: Any) -> str | None:
    if trainer.is_in_train:
        return "It is training already. Call protect before train."
    if trainer.train_dataset is None:
        return "It has no train_dataset."
    if trainer.model_init:
        return "It has model_init, and so trains another model than it now has. Give it model=."
    if not any(parameter.requires_grad for parameter in trainer.model.parameters()):
        return "None of the model's weights is trained."
    optimizer_name = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if "lomo" in optimizer_name or "layerwise" in optimizer_name:
        return f"The optimiser {optimizer_name} steps in every backward pass."
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if any(getattr(parallelism, flag, False) for flag in ("tp_enabled", "cp_enabled", "sp_enabled")):
        return "The model or its sequences are split over processes."
    if getattr(trainer.args, "ddp_static_graph", False):
        return "Replay adds a backward pass to some steps, which ddp_static_graph forbids."
    return None


def describe_run(trainer: Any, *, read_rows: bool) -> TrainingRun:
    """Describe the training that is to come. With `read_rows`, also read its first rows as tokens."""
    args = trainer.args
    rows_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    output_dir = Path(args.output_dir)
    run = TrainingRun([], [], rows_per_step, 0, output_dir, args.seed, _find_earlier_dirs(trainer))
    _last_output_dirs[get_base_model(trainer)] = output_dir.resolve()
    if not read_rows:
        return run

    n_tokens = 0
    with preserve_rng_state(), peek_training_rows(trainer) as rows:
        for row in islice(rows, _MAX_ROWS):
            if isinstance(row, Mapping) and any(row.get(column) for column in CHAT_IMAGE_COLUMNS):
                run.image_rows.append(deepcopy(row))  # The collator may change a row in place.
            run.rows.append(_token_ids(row, trainer))
            n_tokens += len(run.rows[-1])
            if n_tokens > _MAX_TOKENS:
                break
    if not run.rows:
        raise InputError("This trainer cannot be protected. Its train_dataset is empty.")

    if args.max_steps > 0:
        return run._replace(total_rows=args.max_steps * rows_per_step)
    return run._replace(total_rows=int(len(trainer.train_dataset) * args.num_train_epochs))


def _find_earlier_dirs(trainer: Any) -> list[Path]:
    """List the folder from which the model was loaded, and that of the last trainer in which it was protected."""
    model = get_base_model(trainer)
    folders = []
    if getattr(model, "name_or_path", None):
        source = Path(model.name_or_path)
        folders += [source, source.parent]  # A checkpoint, and often a final model, lie in a subfolder.
    if model in _last_output_dirs:
        folders.append(_last_output_dirs[model])
    return folders


def _token_ids(row: Any, trainer: Any) -> TokenIds:
    """Return a row's tokens without padding. A row that is not tokenized yet goes through the trainer's collator."""
    try:
        if isinstance(row, Mapping) and "chosen_ids" in row:  # A preference pair, as `DPOTrainer` prepares it.
            return [*row["prompt_ids"], *row["chosen_ids"]]
        if isinstance(row, Mapping) and "prompt" in row and hasattr(trainer, "reward_funcs"):
            return _tokenize_prompt(row["prompt"], trainer)
        if not isinstance(row, Mapping) or "input_ids" not in row:
            row = trainer.data_collator([row])
        token_ids = torch.as_tensor(row["input_ids"]).ravel()
        mask = torch.as_tensor(row.get("attention_mask", torch.ones_like(token_ids))).ravel()
        return token_ids[mask != 0].tolist()
    except MODEL_ERRORS as error:
        raise InputError(
            f"This trainer cannot be protected. Neither its rows nor its collator give input_ids: {error!r:.200}"
        ) from error


def _tokenize_prompt(prompt: str | list[dict[str, Any]], trainer: Any) -> TokenIds:
    """Tokenize a prompt of a trainer that generates the responses itself, as `GRPOTrainer` does."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    if isinstance(prompt, str):
        return tokenizer.encode(prompt)
    options = {"add_generation_prompt": True, "return_dict": False, **trainer.chat_template_kwargs}
    return tokenizer.apply_chat_template(prompt, **options)


@contextmanager
def model_before_training(trainer: Any) -> Iterator[Any]:
    """Yield the model as it is now. An adapter that has not been trained adds nothing, and is disabled to save time."""
    wrapper = getattr(trainer.model, "_orig_mod", trainer.model)
    requires_grad = {parameter: parameter.requires_grad for parameter in wrapper.parameters()}
    without_adapter = wrapper.disable_adapter() if _has_untrained_lora(wrapper) else nullcontext()
    try:
        with unwrap_model_for_eval(trainer) as model, without_adapter:
            yield model
    finally:
        for parameter, was_trainable in requires_grad.items():  # PEFT sets these anew when it enables an adapter.
            parameter.requires_grad_(was_trainable)


def _has_untrained_lora(model: Any) -> bool:
    """Tell whether all that PEFT has added are LoRA factors whose product is zero."""
    if not hasattr(model, "active_peft_config"):
        return False
    for name, parameter in model.named_parameters():
        is_from_adapter = any(part in model.peft_config for part in name.split("."))
        has_no_effect = ".lora_A." in name or (".lora_B." in name and not parameter.any())
        if is_from_adapter and not has_no_effect:
            return False
    return True
