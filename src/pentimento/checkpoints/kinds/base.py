"""What a kind of model must say. The defaults are those of a model that reads text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr
from torch import Tensor

from pentimento.checkpoints.data.corpus import Batch, Corpus
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.measures import MEASURES
from pentimento.checkpoints.measures.base import Measure
from pentimento.checkpoints.measures.observed import Observed
from pentimento.checkpoints.models import processors
from pentimento.checkpoints.models.folders import Checkpoint
from pentimento.checkpoints.models.loading import load_config
from pentimento.checkpoints.models.predictor import Predictor
from pentimento.checkpoints.work import Work
from pentimento.core import InputError, Notice, Steps
from pentimento.core.checks import check_seed, whole_number


class Kind(ABC):
    """How such a model is recognised and loaded, and how rows become its examples.

    Attributes:
        name: For messages, and for a result's settings.
        auto_class, architectures: Transformers' Auto class, and its table of class names by model type.
        peft_task, own_file: An adapter's `task_type`, or a file, that says that a checkpoint is of this kind.
        targets: What the rows of its head stand for: "tokens", "classes" or "documents". Measures go by that.
        max_tokens, repair_tokens: How much of a file is sampled by default, to diagnose and to repair.
        options: Which of `context`, `text_column` and `label_column` apply.
        unused_weights: Prefixes of the weights that a checkpoint may lack.
    """

    name: str
    auto_class: str
    architectures: Mapping[str, Any]
    targets: str
    peft_task: str | None = None
    own_file: str | None = None
    encoder_decoder = False
    max_tokens = repair_tokens = 65_536
    options: tuple[str, ...] = ("context", "text_column", "label_column")
    unused_weights: tuple[str, ...] = ()

    @abstractmethod
    def read(self, path: Path, name: str, how: Sampling, takes: Preprocessing) -> Corpus:
        """A random sample of a file, refused if it is too small."""

    def config(self, checkpoint: Checkpoint) -> Any:
        return load_config(checkpoint)

    def processors(self, before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
        return processors.tokenizers(before, after)

    def longest(self, config: Any) -> int:
        """The most tokens that a model takes at once. RoBERTa and its kin spend two positions on padding."""
        positions = getattr(config, "max_position_embeddings", None) or 2**20
        return positions - 2 if positions % 64 == 2 else positions

    def notices(self, before: Any, after: Any) -> list[Notice]:
        """On how the two configs differ."""
        return []

    @property
    def measures(self) -> list[Measure]:
        return [each for each in MEASURES if self.targets in each.suits]

    def sampling(self, configs: list[Any], *, repairing: bool = False, **given: Any) -> Sampling:
        """The user's options for these models, checked. None stands for the default."""
        for name in ("context", "text_column", "label_column"):
            if given[name] is not None and name not in self.options:
                raise InputError(f"--{name.replace('_', '-')} ({name}=) does not apply to a {self.name}.")
        tokens, context, longest = given["max_tokens"], given["context"], min(map(self.longest, configs))
        usual = self.repair_tokens if repairing else self.max_tokens
        return Sampling(
            usual if tokens is None else whole_number("max_tokens", tokens, 1),
            min(512, longest) if context is None else whole_number("context", context, 2, longest),
            given["text_column"],
            given["label_column"],
            check_seed(given["seed"]),
        )


class PredictorKind(Kind):
    """A kind whose answers come from a linear head. It can be repaired, and watched while it trains.

    Attributes:
        probed: Whether the head is small enough to be fitted anew. If not, an affine map of the states stands in.
    """

    probed = False

    def predictor(self, model: Any, probe: Batch, name: str) -> Predictor:
        """Its final states, head and blocks."""
        return Predictor.checked(model, probe, name)

    def relabelled(self, before: Any, after: Any) -> bool:
        """From the configs, whether the head's rows stand for other targets than they did."""
        return False

    def old_rows(self, before: Any, after: Any) -> Tensor | None:
        """If so, the new head's row for each old target; None if it has not got them all."""
        return None

    def made_up_data(
        self, model: Callable[[], Any], takes: Preprocessing, how: Sampling, work: Work, steps: Steps
    ) -> Corpus:
        """What stands in for old data, from the old model."""
        raise InputError(f"A {self.name} cannot make up its old data, as a language model can. Give --old-data.")

    def details(self, before: Observed, after: Observed, takes: Preprocessing) -> xr.Dataset:
        """More variables for the diagnosis of one old data set."""
        return xr.Dataset()
