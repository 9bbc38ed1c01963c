"""The base classes of the kinds of model. Their defaults are those of a model that reads text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch
import transformers
import xarray as xr
from torch import Tensor

from pentimento.common import InputError, Steps, prefix_errors
from pentimento.common.checks import check_integer
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.arguments import MIN_CONTEXT, check_reading_arguments
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Batch, Corpus
from pentimento.finetuning.data.options import DataConfig, Preprocessing, parse_column_names
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.metrics import get_metrics
from pentimento.finetuning.metrics.predictions import Predictions
from pentimento.finetuning.metrics.texts import TextMetric
from pentimento.finetuning.models.checkpoint import Checkpoint
from pentimento.finetuning.models.loading import load_config, load_model
from pentimento.finetuning.models.placement import Placement
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.processors import load_tokenizers

# A length, in tokens, that no example reaches. It stands for "no limit".
UNLIMITED_LENGTH = 2**20

# The length of a window of running text, in tokens, unless the user gives `context` or the model takes fewer.
_DEFAULT_CONTEXT = 512


class ModelKind(ABC):
    """A kind of model: how its checkpoints are recognised and loaded, and how rows of data become its examples.

    Attributes:
        name: What it is called in messages and in a result's settings.
        auto_class: The name of the Auto class in Transformers that loads it.
        architectures: That class's table, from each model type to the name of its class, or to several names.
        peft_task_type: The `task_type` by which an adapter says that it is of this kind.
        marker_file: A file whose presence says that a checkpoint is of this kind.
        is_encoder_decoder: Whether its models are encoder-decoders.
        can_swap_heads: Whether its network reads text, and may be fine-tuned under the head of another such kind.
        diagnosis_max_tokens: The tokens that are sampled from each file for a diagnosis, by default.
        repair_max_tokens: The same for a repair.
        default_max_length: The length at which an example that cannot be split is truncated, by default.
        supported_options: Which of "context", "text_column", "label_column", "score", "end_token" and "labels" apply.
        unused_weights: The prefixes of the weights that a checkpoint may lack.
    """

    name: str
    auto_class: str
    architectures: Mapping[str, Any]
    peft_task_type: str | None = None
    marker_file: str | None = None
    is_encoder_decoder: bool = False
    can_swap_heads: bool = False
    diagnosis_max_tokens: int = 65_536
    repair_max_tokens: int = 65_536
    default_max_length: int = 512
    supported_options: tuple[str, ...] = ("context", "text_column", "label_column")
    unused_weights: tuple[str, ...] = ()

    @property
    def name_with_article(self) -> str:
        """The name with its indefinite article, such as "an image classifier"."""
        article = "an" if self.name[0] in "aeiou" else "a"
        return f"{article} {self.name}"

    @abstractmethod
    def as_predictor_kind(self) -> "PredictorKind":
        """Return the kind as which these models are repaired."""

    # Recognising and loading checkpoints

    def get_architectures(self, model_type: str) -> tuple[str, ...]:
        """Return the names of Transformers' classes of this kind for `model_type`. There may be none."""
        class_names = self.architectures.get(model_type, ())
        return (class_names,) if isinstance(class_names, str) else tuple(class_names)

    def check_pair(self, before: Checkpoint, after: Checkpoint) -> None:
        """Raise `InputError` if it is not clear how the two checkpoints are to be compared."""
        if after.same_classes is not None:
            raise InputError(f"--same-classes (same_classes=) does not apply to {self.name_with_article}.")

    def get_auto_class(self, before: Checkpoint, after: Checkpoint) -> Any:
        """Return the Auto class that loads both checkpoints."""
        return getattr(transformers, self.auto_class)

    def load_config(self, checkpoint: Checkpoint) -> Any:
        """Load a checkpoint's config."""
        return load_config(checkpoint)

    def load(self, checkpoint: Checkpoint, pair: tuple[Checkpoint, Checkpoint], placement: Placement) -> Any:
        """Load the model in `checkpoint`, which is one of `pair`."""
        auto_class = self.get_auto_class(*pair)
        config = self.load_config(checkpoint)  # Loaded afresh, since a model modifies its config.
        return load_model(checkpoint, auto_class, config, placement, self.unused_weights)

    def load_processors(self, before: Checkpoint, after: Checkpoint) -> tuple[Any, Any]:
        """Load the tokenizers, or the image processors, of both checkpoints."""
        return load_tokenizers(before, after)

    def get_media_loader(self, checkpoint: Checkpoint, other: Checkpoint) -> Callable[[], Any] | None:
        """Return a function that loads the processor for audio or images, if the model has one beside its tokenizer.

        It is taken from `other` if `checkpoint` was saved without it.
        """
        return None

    def get_max_length(self, config: Any) -> int:
        """Return the most tokens that a model with this config takes at once."""
        n_positions = getattr(config, "max_position_embeddings", None) or UNLIMITED_LENGTH
        # RoBERTa and its kin spend two positions on padding. Their count is two more than a round number, such as 514.
        return n_positions - 2 if n_positions % 64 == 2 else n_positions

    # Reading data

    @abstractmethod
    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        """Read a random sample of a data set as a corpus.

        Args:
            source: A file, or rows in memory.
            name: What to call the corpus.
            data_config: How much to read, and from which columns.
            preprocessing: The model's tokenizer or processor, and its config.

        Raises:
            InputError: If a row cannot be read, or the sample is too small.
        """

    def read_all(
        self, sources: Mapping[str, Source], data_config: DataConfig, preprocessing: Preprocessing
    ) -> list[Corpus]:
        """Read several data sets, given by name, and check that one metric scores them all."""
        corpora = []
        for name, source in sources.items():
            with prefix_errors(
                source if isinstance(source, PathLike) else name
            ):  # An error then says which data set it was.
                corpora.append(self.read(source, name, data_config, preprocessing))

        units = {corpus.name: get_metrics(corpus)[0].terms.unit for corpus in corpora}
        if len(set(units.values())) > 1:
            scored_by = ", ".join(f"{name} by {unit}" for name, unit in units.items())
            raise InputError(
                f"The old data sets would be scored by different metrics: {scored_by}. Give them in separate runs."
            )
        return corpora

    def make_data_config(
        self,
        configs: list[Any],
        *,
        seed: int,
        repairing: bool = False,
        max_tokens: int | None = None,
        context: int | None = None,
        text_column: str | None = None,
        label_column: str | None = None,
        score: str | None = None,
        end_token: bool | None = None,
        labels: str | None = None,
        ignore_columns: str | Sequence[str] | None = None,
    ) -> DataConfig:
        """Check the user's options for reading data, and fill in this kind's defaults for those that are None.

        `configs` are those of all the models that will read the data, and `repairing` says whether it is for a repair.
        The other arguments are as in `diagnose_checkpoints`.
        """
        self._check_options_apply(
            context=context,
            text_column=text_column,
            label_column=label_column,
            score=score,
            end_token=end_token,
            labels=labels,
        )
        check_reading_arguments(max_tokens=max_tokens, context=context, score=score, labels=labels, seed=seed)

        model_max_length = min(self.get_max_length(config.get_text_config()) for config in configs)
        if context is None:
            context = min(_DEFAULT_CONTEXT, model_max_length)
            max_length = min(self.default_max_length, model_max_length)
        else:
            context = check_integer("--context (context=)", context, MIN_CONTEXT, model_max_length)
            max_length = context

        if max_tokens is None:
            max_tokens = self.repair_max_tokens if repairing else self.diagnosis_max_tokens

        return DataConfig(
            max_tokens=int(max_tokens),
            context=context,
            text_column=text_column,
            label_column=label_column,
            seed=int(seed),
            max_length=max_length,
            score=score,
            end_token=end_token,
            labels=labels,
            ignore_columns=parse_column_names(ignore_columns or ()),
        )

    def _check_options_apply(self, **options: object) -> None:
        """Refuse an option that was given although this kind of model would ignore it."""
        for name, value in options.items():
            if value is not None and name not in self.supported_options:
                raise InputError(f"--{name.replace('_', '-')} ({name}=) does not apply to {self.name_with_article}.")


class PredictorKind(ModelKind):
    """A kind of model whose predictions come from a linear head. It can be repaired, and monitored while it trains.

    Attributes:
        text_metric: The metric of generated texts, for an encoder-decoder.
    """

    text_metric: TextMetric | None = None

    def as_predictor_kind(self) -> "PredictorKind":
        return self

    def make_predictor(self, model: Any, probe_batch: Batch, name: str) -> Predictor:
        """Wrap a model so that its final hidden states, head and blocks can be used apart.

        They are checked against the model's own output on `probe_batch`. Errors call the model `name`.
        """
        return Predictor.from_model(model, probe_batch, name)

    def is_relabelled(self, before_config: Any, after_config: Any) -> bool:
        """Tell whether fine-tuning changed which labels the head's rows stand for."""
        return False

    def find_base_label_rows(self, before_config: Any, after_config: Any) -> Tensor | None:
        """Find the row of a relabelled head for each of the base model's labels. Return None if some have no row."""
        return None

    def generate_replay_data(
        self,
        load_base_model: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
        steps: Steps,
    ) -> Corpus:
        """Sample data from the base model, to stand in for old data. Only a causal language model can."""
        raise InputError(
            f"{self.name_with_article.capitalize()} cannot generate old data. Give --old-data. It needs no labels."
        )

    def prepare_replay_data(self, corpus: Corpus) -> Corpus:
        """Prepare old data for use in a repair. This is called before `fill_labels`."""
        return corpus

    def fill_labels(
        self,
        corpus: Corpus,
        load_base_model: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        """Fill in what the data left to the base model: by default the labels, if it had none.

        The model is loaded only if its predictions are needed and are not in `cache`.
        """
        if corpus.has_labels:
            return corpus
        predictions = cache.get_or_compute("answers", lambda: _predict_logits(load_base_model(), corpus))
        return self.label_from_logits(corpus, predictions["logits"])

    def label_from_logits(self, corpus: Corpus, logits: Tensor) -> Corpus:
        """Label a corpus with the base model's predictions, given its logits of shape (n_targets, n_outputs)."""
        examples = []
        for example, example_logits in zip(corpus.examples, logits.split(corpus.n_targets.tolist()), strict=True):
            is_scored = example.targets != IGNORE_INDEX
            targets = example.targets.masked_scatter(is_scored, example_logits.argmax(dim=1))
            examples.append(example._replace(targets=targets))
        return replace(corpus, examples=examples, has_labels=True)

    def add_inferred_targets(
        self, new_data: Corpus, finetuned_model: Predictor, preprocessing: Preprocessing, data_config: DataConfig
    ) -> Corpus:
        """Add to the new data any further targets on which the fine-tuned model was evidently trained."""
        return new_data

    def compute_details(self, before: Predictions, after: Predictions, preprocessing: Preprocessing) -> xr.Dataset:
        """Compute any further variables that this kind adds to the diagnosis of one old data set."""
        return xr.Dataset()


@torch.no_grad()
def _predict_logits(predictor: Predictor, corpus: Corpus) -> Tensors:
    """Compute {"logits": (n_targets, n_outputs)}, in the order of the corpus."""
    batch_logits = []
    example_indices = []
    for batch in corpus.iter_batches():
        hidden_states = predictor.hidden_states(batch)
        batch_logits.append(predictor.head.logits(hidden_states).cpu())
        example_indices.append(batch.example_indices)
    corpus_order = np.argsort(np.concatenate(example_indices), kind="stable")  # The batches were sorted by length.
    return {"logits": torch.cat(batch_logits)[corpus_order]}
