"""What a kind of model must say. The defaults are those of a model that reads text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

import transformers
import xarray as xr
from torch import Tensor

from pentimento.checkpoints.data.corpus import Batch, Corpus
from pentimento.checkpoints.data.files import Source
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.measures import MEASURES
from pentimento.checkpoints.measures.base import Measure
from pentimento.checkpoints.measures.observed import Observed
from pentimento.checkpoints.models import processors
from pentimento.checkpoints.models.folders import Checkpoint
from pentimento.checkpoints.models.loading import load_config
from pentimento.checkpoints.models.predictor import Predictor
from pentimento.checkpoints.work import Work
from pentimento.core import InputError, Notice, Steps, titled
from pentimento.core.checks import check_seed, whole_number

OPTIONS = ("context", "text_column", "label_column", "score", "end_token")


class Kind(ABC):
    """How such a model is recognised and loaded, and how rows become its examples.

    Attributes:
        name: For messages, and for a result's settings.
        auto_class, architectures: Transformers' Auto class, and its table of class names by model type.
        peft_task, own_file: An adapter's `task_type`, or a file, that says that a checkpoint is of this kind.
        targets: What the rows of its head stand for: "tokens", "classes" or "documents". Measures go by that.
        max_tokens, repair_tokens: How much of a file is sampled by default, to diagnose and to repair.
        options: Which of `OPTIONS` apply.
        whole_tokens: By default, the length at which an example that cannot be parted is cut short.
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
    whole_tokens = 512
    options: tuple[str, ...] = ("context", "text_column", "label_column")
    unused_weights: tuple[str, ...] = ()

    @abstractmethod
    def read(self, source: Source, name: str, how: Sampling, takes: Preprocessing) -> Corpus:
        """A random sample of a file, or of rows, refused if it is too small."""

    def corpora(self, data: Mapping[str, Source], how: Sampling, takes: Preprocessing) -> list[Corpus]:
        """`read` for each, whose errors then say which it was."""
        found = []
        for name, source in data.items():
            with titled(source if isinstance(source, PathLike) else name):
                found.append(self.read(source, name, how, takes))
        return found

    def classes(self, family: str) -> tuple[str, ...]:
        """The names of Transformers' classes for this kind, in a family of models."""
        own = self.architectures.get(family, ())
        return (own,) if isinstance(own, str) else tuple(own)

    def loader(self, before: Checkpoint, after: Checkpoint) -> Any:
        """The Auto class that loads both."""
        return getattr(transformers, self.auto_class)

    def config(self, checkpoint: Checkpoint) -> Any:
        return load_config(checkpoint)

    def processors(self, before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
        return processors.tokenizers(before, after)

    def longest(self, config: Any) -> int:
        """The most tokens that a model takes at once. RoBERTa and its kin spend two positions on padding."""
        positions = getattr(config, "max_position_embeddings", None) or 2**20
        return positions - 2 if positions % 64 == 2 else positions

    def notices(self, before: Any, after: Any, tuned: Checkpoint) -> list[Notice]:
        """On how the two configs differ, and on what had to be assumed of the fine-tuned checkpoint."""
        return []

    @property
    def measures(self) -> list[Measure]:
        return [each for each in MEASURES if self.targets in each.suits]

    def sampling(self, configs: list[Any], *, repairing: bool = False, **given: Any) -> Sampling:
        """The user's options for these models, checked. None stands for the default."""
        for name in OPTIONS:
            if given.get(name) is not None and name not in self.options:
                raise InputError(f"--{name.replace('_', '-')} ({name}=) does not apply to a {self.name}.")
        if given.get("score") not in (None, "assistant", "all"):
            raise InputError(f"--score (score=) is assistant or all, and not {given['score']!r}.")
        tokens, longest = given.get("max_tokens"), min(self.longest(each.get_text_config()) for each in configs)
        context = None if given.get("context") is None else whole_number("context", given["context"], 2, longest)
        usual = self.repair_tokens if repairing else self.max_tokens
        return Sampling(
            usual if tokens is None else whole_number("max_tokens", tokens, 1),
            context or min(512, longest),
            given.get("text_column"),
            given.get("label_column"),
            check_seed(given["seed"]),
            context or min(self.whole_tokens, longest),
            given.get("score"),
            given.get("end_token"),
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
        self, model: Callable[[], Predictor], takes: Preprocessing, how: Sampling, work: Work, steps: Steps
    ) -> Corpus:
        """What stands in for old data, from the old model."""
        raise InputError(f"A {self.name} cannot make up its old data, as a language model can. Give --old-data.")

    def as_trained(
        self, new: Corpus, tuned: Predictor, takes: Preprocessing, how: Sampling
    ) -> tuple[Corpus, list[Notice]]:
        """The new data, with any more targets that the fine-tuned model shows that it was trained on."""
        return new, []

    def details(self, before: Observed, after: Observed, takes: Preprocessing) -> xr.Dataset:
        """More variables for the diagnosis of one old data set."""
        return xr.Dataset()
