"""Tokenized examples, and how they are split and batched."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pentimento.common import InputError, Notice
from pentimento.common.resampling import Estimate, bootstrap_ratio
from pentimento.finetuning.data.images import compute_image_inputs

# The default size of a batch, padding included. It is in tokens so that memory does not depend on example lengths.
BATCH_TOKENS = 1024

# The target of a position that is not scored, as in PyTorch and Transformers.
IGNORE_INDEX = -100

# The key under which the inputs of an example with images hold its `ImageToken`. No model is given this key.
IMAGE_TOKEN_KEY = "pictured"


class Example(NamedTuple):
    """One tokenized sequence, image or recording, with what the model should predict for it.

    Attributes:
        inputs: Tensors for the model, or anything that the corpus's collate function turns into them.
        targets: For each position, the token or class that the head should predict there, or `IGNORE_INDEX`. The shape
            is (sequence_length,). Unlike the `labels` of Transformers, a language model's targets are shifted already.
        document: The id of the document that the example comes from. A long text gives several examples.
        ends_text: Whether a text ends with this example, and has no token that marks its end.
        origin: What the example was tokenized from, such as a conversation or a completion.
        n_encoder_tokens: The number of tokens that only an encoder reads.
        target_scores: The target scores, for a head that predicts scores and not a token or a class.
        rejected: If this is the chosen response of a preference pair, the same prompt with the other response.
    """

    inputs: Any
    targets: Tensor
    document: int
    ends_text: bool = False
    origin: Any = None
    n_encoder_tokens: int = 0
    target_scores: Tensor | None = None
    rejected: "Example | None" = None

    @property
    def n_tokens(self) -> int:
        """The number of tokens, including those that only an encoder reads."""
        return len(self.targets) + self.n_encoder_tokens


class Batch(NamedTuple):
    """The inputs of one forward pass, and the targets of its scored positions.

    Attributes:
        inputs: The keyword arguments for the model.
        loss_mask: A boolean mask of the positions that have a target, of shape (batch_size, sequence_length).
        targets: The token or class at each scored position, of shape (n_targets,). For a head that predicts scores,
            the shape is (n_targets, n_outputs).
        example_indices: For each target, the index of its example in the corpus, of shape (n_targets,).
        task: What the targets stand for, as in `Corpus`.
    """

    inputs: dict[str, Any]
    loss_mask: Tensor
    targets: Tensor
    example_indices: np.ndarray
    task: str = "tokens"

    @property
    def first_target_indices(self) -> np.ndarray:
        """The index in `targets` of the first target of each example."""
        _, first_indices = np.unique(self.example_indices, return_index=True)
        return first_indices


def pad_batch(rows: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
    """Collate the inputs of examples into tensors of shape (batch_size, sequence_length).

    Padding goes on the right, where it changes the position of no other token. An attention mask is added, and so are
    the inputs for any images.
    """
    image_tokens = []
    tensor_rows = []
    for row in rows:
        tensors = dict(row)
        if IMAGE_TOKEN_KEY in tensors:
            image_tokens.append(tensors.pop(IMAGE_TOKEN_KEY))
        if "input_ids" in tensors:
            tensors["attention_mask"] = torch.ones_like(tensors["input_ids"])
        tensor_rows.append(tensors)

    inputs = {}
    for name in tensor_rows[0]:
        sequences = [tensors[name] for tensors in tensor_rows]
        padding_value = IGNORE_INDEX if name == "labels" else 0
        inputs[name] = pad_sequence(sequences, batch_first=True, padding_value=padding_value)
    if image_tokens:
        inputs |= compute_image_inputs(image_tokens, inputs["input_ids"])
    return inputs


@dataclass(frozen=True)
class Corpus:
    """The examples that were sampled from one data set, in a random order.

    The examples of one document always stay together, both in a split and in a bootstrap resample.

    Attributes:
        name: The name of the data set in results and messages.
        examples: The examples.
        collate_fn: The collate function, from the `inputs` of some examples to the model's keyword arguments.
        has_prompts: Whether it holds prompts with responses, and not only plain text.
        stop_token_ids: The ids of the tokens with which its responses end.
        notices: The warnings that arose while it was read.
        task: What its targets stand for, such as "tokens" or "classes". This selects the metric.
        class_names: The names of the head's outputs, if the metric needs them.
        has_labels: Whether its targets are real. If not, they are placeholders for the base model's predictions.
    """

    name: str
    examples: Sequence[Example]
    collate_fn: Callable[[Sequence[Any]], dict[str, Tensor]] = pad_batch
    has_prompts: bool = False
    stop_token_ids: Sequence[int] = ()
    notices: Sequence[Notice] = ()
    task: str = "tokens"
    class_names: Sequence[str] = ()
    has_labels: bool = True

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def document_indices(self) -> np.ndarray:
        """The index of each example's document, counted from 0 in order of first appearance. Shape: (n_examples,)."""
        index_by_id: dict[int, int] = {}
        for example in self.examples:
            index_by_id.setdefault(example.document, len(index_by_id))
        return np.array([index_by_id[example.document] for example in self.examples], dtype=int)

    @cached_property
    def examples_by_document(self) -> list[np.ndarray]:
        """For each document, the indices of its examples."""
        example_indices = np.argsort(self.document_indices, kind="stable")
        document_ends = np.bincount(self.document_indices).cumsum()
        return np.split(example_indices, document_ends[:-1])

    @cached_property
    def n_targets(self) -> np.ndarray:
        """The number of scored positions in each example. Shape: (n_examples,)."""
        return np.array([int((example.targets != IGNORE_INDEX).sum()) for example in self.examples], dtype=int)

    @property
    def n_tokens(self) -> int:
        """The number of tokens in all examples."""
        return sum(example.n_tokens for example in self.examples)

    @property
    def max_length(self) -> int:
        """The number of tokens in the longest example."""
        return max((example.n_tokens for example in self.examples), default=0)

    @property
    def checksum(self) -> int:
        """A checksum of which documents were sampled, and of what is scored in them."""
        document_ids = np.array([example.document for example in self.examples])
        targets = torch.cat([example.targets for example in self.examples]).numpy()
        return zlib.crc32(document_ids.tobytes() + targets.tobytes())

    @cached_property
    def all_targets(self) -> np.ndarray:
        """The targets of all examples, in order. Shape: (n_targets,), or (n_targets, n_outputs) for scores."""
        targets = []
        for example in self.examples:
            if example.target_scores is None:
                targets.append(example.targets[example.targets != IGNORE_INDEX])
            else:
                targets.append(example.target_scores.unsqueeze(0))
        return torch.cat(targets).numpy()

    def estimate_mean(self, sums: Sequence[np.ndarray], seed: int) -> Estimate:
        """Estimate the mean per target of some quantities, with errors from a bootstrap over documents.

        Args:
            sums: For each quantity, its sum over the targets of each example. Shape: (n_quantities, n_examples).
            seed: The seed of the bootstrap.
        """
        return bootstrap_ratio(np.array(sums), self.n_targets, self.document_indices, seed)

    # Batching

    def plan_batches(self, tokens: int = BATCH_TOKENS) -> list[list[int]]:
        """Group the examples into batches of at most `tokens` tokens, and return the indices of each batch.

        Examples of similar length go together, so that there is little padding. One that exceeds `tokens` goes alone.
        """
        lengths = [example.n_tokens for example in self.examples]
        longest_first = sorted(range(len(self)), key=lambda index: -lengths[index])
        batches = []
        start = 0
        while start < len(longest_first):
            padded_length = lengths[longest_first[start]]
            batch_size = max(tokens // padded_length, 1)
            batches.append(longest_first[start : start + batch_size])
            start += batch_size
        return batches

    def make_batch(self, indices: Sequence[int]) -> Batch:
        """Collate the examples at `indices` into one batch."""
        examples = [self.examples[index] for index in indices]
        padded_targets = pad_sequence(
            [example.targets for example in examples], batch_first=True, padding_value=IGNORE_INDEX
        )
        loss_mask = padded_targets != IGNORE_INDEX  # (batch_size, sequence_length)
        target_rows = loss_mask.nonzero()[:, 0].numpy()  # (n_targets,)
        example_indices = np.asarray(indices)[target_rows]

        target_scores = [example.target_scores for example in examples if example.target_scores is not None]
        targets = torch.stack(target_scores) if target_scores else padded_targets[loss_mask]

        # Whisper's features are computed with PyTorch, and a caller's autocast would lower their precision.
        with torch.autocast("cpu", enabled=False):
            inputs = self.collate_fn([example.inputs for example in examples])
        return Batch(inputs, loss_mask, targets, example_indices, self.task)

    def iter_batches(self, tokens: int = BATCH_TOKENS) -> Iterator[Batch]:
        """Iterate over all examples, in batches of at most `tokens` tokens."""
        return map(self.make_batch, self.plan_batches(tokens))

    def make_trial_batch(self) -> Batch:
        """Make a batch of the shortest example alone, which is the cheapest input on which to check a model."""
        shortest_index = min(range(len(self)), key=lambda index: self.examples[index].n_tokens)
        return self.make_batch([shortest_index])

    # Subsets

    def select(self, indices: Iterable[int]) -> "Corpus":
        """Return a corpus of the examples at `indices`."""
        return replace(self, examples=[self.examples[index] for index in indices])

    def select_rejected(self) -> "Corpus":
        """Return a corpus of the rejected responses of those examples that have one."""
        return replace(self, examples=[example.rejected for example in self.examples if example.rejected])

    def take_tokens(self, tokens: int) -> "Corpus":
        """Return a corpus of the first examples, up to and including the one that brings the total to `tokens`."""
        cumulative_lengths = np.cumsum([example.n_tokens for example in self.examples])
        n_examples = int(cumulative_lengths.searchsorted(tokens)) + 1
        return self.select(range(min(n_examples, len(self))))

    def assign_splits(self, shares: Sequence[float]) -> np.ndarray:
        """Assign each document to a split, so that the splits get about these `shares` of the targets.

        Returns:
            The index of each example's split, of shape (n_examples,).
        """
        document_sizes = np.bincount(self.document_indices, weights=self.n_targets)
        split_sizes = np.zeros(len(shares))
        document_splits = np.zeros(len(document_sizes), dtype=int)
        # The documents are in a random order already. Each goes to the split that is furthest below its share.
        for document, size in enumerate(document_sizes):
            emptiest_split = np.argmin(split_sizes / shares)
            document_splits[document] = emptiest_split
            split_sizes[emptiest_split] += size
        return document_splits[self.document_indices]

    def split(self, *shares: float) -> list["Corpus"]:
        """Split the corpus by document into corpora that have about these `shares` of the targets."""
        example_splits = self.assign_splits(shares)
        return [self.select(np.flatnonzero(example_splits == split)) for split in range(len(shares))]

    def check_size(self, documents: int, targets: int, unit: str) -> "Corpus":
        """Return the corpus, or raise an `InputError` if it is too small to split into a train and a test set.

        Args:
            documents: The minimum number of distinct documents.
            targets: The minimum number of targets.
            unit: What the error message calls the targets, such as "scored tokens".
        """
        n_documents = len(set(self.document_indices))
        n_targets = self.n_targets.sum()
        if n_documents >= documents and n_targets >= targets:
            return self
        noun = "document" if n_documents == 1 else "documents"
        message = (
            f"It has too little data: {n_targets:,} {unit} in {n_documents:,} distinct {noun}, where {targets:,} in "
            f"{documents} are needed. Give more data, or raise --max-tokens. To have a long text cut into documents, "
            "give it as a .txt file."
        )
        # The notices may explain why, for example if many rows were left out.
        raise InputError(" ".join([message, *map(str, self.notices)]))


def concatenate(corpora: Sequence[Corpus]) -> Corpus:
    """Join the examples of several corpora into one corpus, which takes its other attributes from the first."""
    examples = [example for corpus in corpora for example in corpus.examples]
    return replace(corpora[0], examples=examples)


def take_within_budget(max_tokens: int, examples: Iterable[Example]) -> list[Example]:
    """Take examples until the next would exceed `max_tokens` in total. Examples without a target are skipped."""
    taken = []
    n_tokens = 0
    for example in examples:
        if (example.targets == IGNORE_INDEX).all():
            continue
        n_tokens += example.n_tokens
        if n_tokens > max_tokens:
            break
        taken.append(example)
    return taken
