"""What protection needs to know of a trainer, and the set-ups that it cannot work in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import Trainer

from pentimento.common import InputError
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.finetuning.data.conversations import IMAGE_COLUMNS
from pentimento.finetuning.models.generation import TokenIds
from pentimento.finetuning.models.hooks import MODEL_ERRORS
from pentimento.integrations.transformers.streams import some_rows
from pentimento.integrations.transformers.trainers import check_whole, unwrap_model_for_eval

_ROWS, _TOKENS = 512, 131_072
"""The most of the training data that is looked at."""


def check_setup(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise InputError(f"protect takes a Transformers Trainer or TRL's SFTTrainer, not {type(trainer).__name__}.")
    args, optimiser = trainer.args, str(getattr(trainer.args.optim, "value", trainer.args.optim))
    parallel = getattr(trainer.accelerator, "parallelism_config", None)
    split = any(getattr(parallel, f"{way}_enabled", False) for way in ("tp", "cp", "sp"))
    causes = {
        "It is training already. Call protect before train.": trainer.is_in_train,
        "It has no train_dataset.": trainer.train_dataset is None,
        "It has model_init, and so trains another model than it now has. Give it model=.": trainer.model_init,
        "None of the model's weights is trained.": not any(p.requires_grad for p in trainer.model.parameters()),
        f"The optimiser {optimiser} steps in every backward pass.": "lomo" in optimiser or "layerwise" in optimiser,
        "The model or its sequences are split over processes.": split,
        "Replay adds a backward pass to some steps, which ddp_static_graph forbids.": getattr(
            args, "ddp_static_graph", False
        ),
    }
    if cause := next((text for text, holds in causes.items() if holds), None):
        raise InputError(f"This trainer cannot be protected. {cause}")
    check_whole(trainer)


class Course(NamedTuple):
    """Some of the training `rows` as tokens; how many rows make a step, over all processes; and how many all steps.

    Where rows have images, `pictured` has them as they were given. Only a causal language model's rows are looked at.
    """

    rows: list[TokenIds]
    in_step: int
    in_all: int
    pictured: list[Any]

    @classmethod
    def of(cls, trainer: Any, speaks: bool) -> "Course":
        data, args = trainer.train_dataset, trainer.args
        in_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if not speaks:
            return cls([], in_step, 0, [])
        rows, pictured, tokens = [], [], 0
        with preserve_rng_state(), some_rows(trainer) as given:
            for row in islice(given, _ROWS):
                pictured += [deepcopy(row)] if isinstance(row, Mapping) and any(map(row.get, IMAGE_COLUMNS)) else []
                rows.append(_tokens(row, trainer))
                tokens += len(rows[-1])
                if tokens > _TOKENS:
                    break
        if not rows:
            raise InputError("This trainer cannot be protected. Its train_dataset is empty.")
        in_all = args.max_steps * in_step if args.max_steps > 0 else int(len(data) * args.num_train_epochs)
        return cls(rows, in_step, in_all, pictured)

    @property
    def length(self) -> int:
        """The tokens in a row."""
        return round(np.mean([*map(len, self.rows)]))


def _tokens(row: Any, trainer: Any) -> TokenIds:
    """Without padding. A row that is not tokens yet goes through the trainer's collator."""
    try:
        if not isinstance(row, Mapping) or "input_ids" not in row:
            row = trainer.data_collator([row])
        ids = torch.as_tensor(row["input_ids"]).ravel()
        return ids[torch.as_tensor(row.get("attention_mask", torch.ones_like(ids))).ravel() != 0].tolist()
    except MODEL_ERRORS as error:
        raise InputError(
            "This trainer cannot be protected. Neither its rows nor its collator give input_ids, as supervised "
            f"fine-tuning's do: {error!r:.200}"
        ) from error


@contextmanager
def old_model(trainer: Any) -> Iterator[Any]:
    """The model as it is now. An adapter that has not been trained adds nothing, and is switched off to save time."""
    outer = getattr(trainer.model, "_orig_mod", trainer.model)
    switched = _has_idle_adapter(outer)
    trained = {each: each.requires_grad for each in outer.parameters()}
    try:
        with unwrap_model_for_eval(trainer) as model, outer.disable_adapter() if switched else nullcontext():
            yield model
    finally:
        for each, was in trained.items():  # PEFT sets these anew when it switches an adapter on.
            each.requires_grad_(was)


def _has_idle_adapter(model: Any) -> bool:
    """Tell whether all that PEFT has added are LoRA factors whose product is zero."""
    if not hasattr(model, "active_peft_config"):
        return False
    added = {
        name: value
        for name, value in model.named_parameters()
        if not model.peft_config.keys().isdisjoint(name.split("."))
    }
    return all(".lora_A." in name or (".lora_B." in name and not value.any()) for name, value in added.items())
