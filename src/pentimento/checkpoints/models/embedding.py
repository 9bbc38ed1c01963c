"""A sentence embedder: a model, and the pooling and prompts that its Sentence Transformers files describe."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pentimento.checkpoints.data.corpus import Batch
from pentimento.checkpoints.models.folders import Checkpoint, read_json
from pentimento.checkpoints.models.predictor import run
from pentimento.core import InputError, listed

_MODES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "lasttoken"}


@dataclass(frozen=True)
class Embedding:
    """How states become one vector. `prompts` go before a query and before a document."""

    pooling: str = "mean"
    normalised: bool = True
    prompts: tuple[str, str] = ("", "")
    longest: int | None = None

    @classmethod
    def described_by(cls, checkpoint: Checkpoint) -> "Embedding | None":
        """None if the checkpoint is a bare Transformers model."""
        if (folder := checkpoint.holding("modules.json")) is None:
            return None

        def settings(path: str) -> dict[str, Any]:
            return read_json(folder / path) if (folder / path).exists() else {}

        modules = {each["type"].rpartition(".")[2]: each["path"] for each in read_json(folder / "modules.json")}
        pooling = settings(f"{modules.get('Pooling')}/config.json")
        flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True and "_mode_" in key]
        modes = [pooling["pooling_mode"]] if "pooling_mode" in pooling else [_MODES.get(key, key) for key in flags]
        unknown = [*modules.keys() - {"Transformer", "Pooling", "Normalize"}]
        if unknown or len(modes) != 1 or modes[0] not in _MODES.values():
            raise InputError(
                f"{checkpoint.name} makes its vectors with {listed(unknown or modes) or 'no pooling'}. Only one of "
                "mean, CLS, max and last-token pooling is read, with no layers after it."
            )
        general = settings("config_sentence_transformers.json")
        named = general.get("prompts") or {}
        default = named.get(general.get("default_prompt_name"), "")
        prompts = named.get("query") or default, named.get("document") or named.get("passage") or default
        if any(prompts) and not pooling.get("include_prompt", True):
            raise InputError(f"{checkpoint.name} leaves its prompts out of the pooling, which is not read.")
        normalised = "Normalize" in modules or general.get("similarity_fn_name") != "dot"
        return cls(modes[0], normalised, prompts, settings("sentence_bert_config.json").get("max_seq_length"))

    def vectors(self, model: Any, batch: Batch) -> Tensor:
        """(examples, units)."""
        states = run(model, batch).last_hidden_state.float()
        mask = batch.inputs["attention_mask"].to(states.device)[..., None]
        match self.pooling:
            case "mean":
                pooled = (states * mask).sum(1) / mask.sum(1)
            case "max":
                pooled = states.masked_fill(mask == 0, -torch.inf).amax(1)
            case "cls":
                pooled = states[:, 0]
            case _:
                pooled = states[batch.scored.to(states.device)]
        return functional.normalize(pooled, dim=1) if self.normalised else pooled
