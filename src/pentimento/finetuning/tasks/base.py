"""What a kind of model must say. The defaults are those of a model that reads text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

import numpy as np
import torch
import transformers
import xarray as xr
from torch import Tensor

from pentimento.common import InputError, Steps, titled
from pentimento.common.checks import check_seed, whole_number
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.corpus import Batch, Corpus
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.labelled import with_answers
from pentimento.finetuning.data.options import DataConfig, Preprocessing, column_list
from pentimento.finetuning.metrics import metrics_for
from pentimento.finetuning.metrics.predictions import Predictions
from pentimento.finetuning.metrics.texts import TextMetric
from pentimento.finetuning.models import processors
from pentimento.finetuning.models.folders import Checkpoint
from pentimento.finetuning.models.loading import load_config, load_model
from pentimento.finetuning.models.placement import Placement
from pentimento.finetuning.models.predictor import Predictor

OPTIONS = ("context", "text_column", "label_column", "score", "end_token", "labels")


class ModelKind(ABC):
    """How such a model is recognised and loaded, and how rows become its examples.

    Attributes:
        name: For messages, and for a result's settings.
        auto_class, architectures: Transformers' Auto class, and its table of class names by model type.
        peft_task, own_file: An adapter's `task_type`, or a file, that says that a checkpoint is of this kind.
        max_tokens, repair_tokens: How much of a file is sampled by default, to diagnose and to repair.
        options: Which of `OPTIONS` apply.
        whole_tokens: By default, the length at which an example that cannot be parted is cut short.
        unused_weights: Prefixes of the weights that a checkpoint may lack.
        takes_heads: Whether it reads text with a network that may be fine-tuned under a head of another such kind.
    """

    name: str
    auto_class: str
    architectures: Mapping[str, Any]
    peft_task: str | None = None
    own_file: str | None = None
    encoder_decoder = takes_heads = False
    max_tokens = repair_tokens = 65_536
    whole_tokens = 512
    options: tuple[str, ...] = ("context", "text_column", "label_column")
    unused_weights: tuple[str, ...] = ()

    @property
    def called(self) -> str:
        return f"{'an' if self.name[0] in 'aeiou' else 'a'} {self.name}"

    @abstractmethod
    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        """A random sample of a file, or of rows, refused if it is too small."""

    def read_all(
        self, data: Mapping[str, Source], data_config: DataConfig, preprocessing: Preprocessing
    ) -> list[Corpus]:
        """`read` for each, whose errors then say which it was."""
        found = []
        for name, source in data.items():
            with titled(source if isinstance(source, PathLike) else name):
                found.append(self.read(source, name, data_config, preprocessing))
        units = {each.name: metrics_for(each)[0].terms.unit for each in found}
        if len({*units.values()}) > 1:
            scored = ", ".join(f"{name} by {unit}" for name, unit in units.items())
            raise InputError(f"The old data sets would not be scored alike: {scored}. Give them in separate runs.")
        return found

    def classes(self, family: str) -> tuple[str, ...]:
        """The names of Transformers' classes for this kind, in a family of models."""
        own = self.architectures.get(family, ())
        return (own,) if isinstance(own, str) else tuple(own)

    def loader(self, before: Checkpoint, after: Checkpoint) -> Any:
        """The Auto class that loads both."""
        return getattr(transformers, self.auto_class)

    def load(self, own: Checkpoint, pair: tuple[Checkpoint, Checkpoint], placement: Placement) -> Any:
        """One of the `pair`, with a config of its own, since a model changes that."""
        return load_model(own, self.loader(*pair), self.config(own), placement, self.unused_weights)

    def config(self, checkpoint: Checkpoint) -> Any:
        return load_config(checkpoint)

    def processors(self, before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
        return processors.tokenizers(before, after)

    def media(self, own: Checkpoint, other: Checkpoint) -> Callable[[], Any] | None:
        """What one has beside its tokenizer, for sound or images."""
        return None

    def longest(self, config: Any) -> int:
        """The most tokens that a model takes at once. RoBERTa and its kin spend two positions on padding."""
        positions = getattr(config, "max_position_embeddings", None) or 2**20
        return positions - 2 if positions % 64 == 2 else positions

    def check_pair(self, before: Checkpoint, after: Checkpoint) -> None:
        """Refuse two checkpoints that leave open how they are to be read."""
        if after.same_classes is not None:
            raise InputError(f"--same-classes (same_classes=) does not apply to {self.called}.")

    @abstractmethod
    def to_repair(self) -> "PredictorKind":
        """The kind as which it is repaired."""

    def make_data_config(self, configs: list[Any], *, repairing: bool = False, **given: Any) -> DataConfig:
        """The user's options for these models, checked. None stands for the default."""
        for name in OPTIONS:
            if given.get(name) is not None and name not in self.options:
                raise InputError(f"--{name.replace('_', '-')} ({name}=) does not apply to {self.called}.")
        if given.get("score") not in (None, "assistant", "all"):
            raise InputError(f"--score (score=) is assistant or all, and not {given['score']!r}.")
        if given.get("labels") not in (None, "names", "numbers"):
            raise InputError(f"--labels (labels=) is names or numbers, and not {given['labels']!r}.")
        ignored = given.get("ignore_columns") or ()
        tokens, longest = given.get("max_tokens"), min(self.longest(each.get_text_config()) for each in configs)
        context = None if given.get("context") is None else whole_number("context", given["context"], 2, longest)
        usual = self.repair_tokens if repairing else self.max_tokens
        return DataConfig(
            usual if tokens is None else whole_number("max_tokens", tokens, 1),
            context or min(512, longest),
            given.get("text_column"),
            given.get("label_column"),
            check_seed(given["seed"]),
            context or min(self.whole_tokens, longest),
            given.get("score"),
            given.get("end_token"),
            given.get("labels"),
            column_list(ignored),
        )


class PredictorKind(ModelKind):
    """A kind whose answers come from a linear head. It can be repaired, and watched while it trains.

    Attributes:
        text_score: Of what an encoder-decoder writes.
    """

    text_score: TextMetric | None = None

    def to_repair(self) -> "PredictorKind":
        return self

    def predictor(self, model: Any, probe: Batch, name: str) -> Predictor:
        """Its final states, head and blocks."""
        return Predictor.from_model(model, probe, name)

    def relabelled(self, before: Any, after: Any) -> bool:
        """From the configs, whether the head's rows stand for other targets than they did."""
        return False

    def old_rows(self, before: Any, after: Any) -> Tensor | None:
        """If so, the new head's row for each old target; None if it has not got them all."""
        return None

    def generate_replay_data(
        self,
        model: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
        steps: Steps,
    ) -> Corpus:
        """What stands in for old data, from the old model. Only a language model has any."""
        raise InputError(f"{self.called.capitalize()} cannot make up its old data. Give --old-data: inputs will do.")

    @torch.no_grad()
    def fill_labels(
        self,
        corpus: Corpus,
        old: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        """With whatever its rows left to the old model: the labels, if they had none."""

        def answers() -> Tensors:
            model = old()
            found = [(each.examples, model.head.logits(model.hidden_states(each)).cpu()) for each in corpus.batches()]
            examples, logits = zip(*found, strict=True)
            return {"logits": torch.cat(logits)[np.argsort(np.concatenate(examples), kind="stable")]}

        return corpus if corpus.labelled else self.labelled(corpus, cache.get_or_compute("answers", answers)["logits"])

    def to_follow(self, corpus: Corpus) -> Corpus:
        """Old data as a repair is to follow it, before it is `completed`."""
        return corpus

    def labelled(self, corpus: Corpus, logits: Tensor) -> Corpus:
        """From the old model's logits for each target."""
        return with_answers(corpus, logits)

    def as_trained(
        self, new: Corpus, tuned: Predictor, preprocessing: Preprocessing, data_config: DataConfig
    ) -> Corpus:
        """The new data, with any more targets that the fine-tuned model shows that it was trained on."""
        return new

    def details(self, before: Predictions, after: Predictions, preprocessing: Preprocessing) -> xr.Dataset:
        """More variables for the diagnosis of one old data set."""
        return xr.Dataset()
