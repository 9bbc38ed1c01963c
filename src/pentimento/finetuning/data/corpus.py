"""Examples that know their document, and batches of them."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pentimento.common import InputError, Notice
from pentimento.common.resampling import Estimate, ratio
from pentimento.finetuning.data.chat_images import image_inputs

BATCH_TOKENS = 1024
IGNORE_INDEX = -100


class Example(NamedTuple):
    """`targets` has an entry for each token: what the head should answer there, or `IGNORE_INDEX`.

    `inputs` are tensors for the model, or whatever the corpus's `prepare` turns into them. `last` says that a text
    ends here, without a token that marks its end. `form` is the conversation or completion that it was made from.
    `extra` counts the tokens that only an encoder reads. If the head gives scores, `values` are those wanted of it.
    """

    inputs: Any
    targets: Tensor
    document: int
    last: bool = False
    form: Any = None
    extra: int = 0
    values: Tensor | None = None

    @property
    def size(self) -> int:
        """In tokens."""
        return len(self.targets) + self.extra


class Batch(NamedTuple):
    """`scored` (examples, places) marks where `targets` belong. `examples` is each target's place in the corpus.

    A target is the number of a row of the head, or a row of values.
    """

    inputs: dict[str, Any]
    scored: Tensor
    targets: Tensor
    examples: np.ndarray
    task: str = "tokens"

    @property
    def firsts(self) -> np.ndarray:
        """The place among `targets` of each example's first."""
        return np.unique(self.examples, return_index=True)[1]


def pad_batch(rows: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
    """Tokens padded on the right, where they move no other token's position."""
    marks = [row["pictured"] for row in rows if "pictured" in row]
    rows = [{key: each for key, each in row.items() if key != "pictured"} for row in rows]
    rows = [row | {"attention_mask": torch.ones_like(row["input_ids"])} if "input_ids" in row else row for row in rows]
    inputs = {key: pad_sequence([row[key] for row in rows], True, IGNORE_INDEX * (key == "labels")) for key in rows[0]}
    return inputs | image_inputs(marks, inputs["input_ids"]) if marks else inputs


@dataclass(frozen=True)
class Corpus:
    """Examples in a random order. Those of one document are never parted: not by a split, and not by a resampling.

    Attributes:
        stops: The tokens with which its answers end.
        notices: What was noticed in reading it.
        task: What its targets stand for, such as "tokens" or "classes". Measures go by that.
        classes: The names of the head's rows, where a measure needs them.
        labelled: If not, its targets only hold places, until the old model has answered.
    """

    name: str
    examples: Sequence[Example]
    prepare: Callable[[Sequence[Any]], dict[str, Tensor]] = pad_batch
    chats: bool = False
    stops: Sequence[int] = ()
    notices: Sequence[Notice] = ()
    task: str = "tokens"
    classes: Sequence[str] = ()
    labelled: bool = True

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def documents(self) -> np.ndarray:
        """For each example, its document's number, counted from 0 in the order of first appearance."""
        numbers: dict[int, int] = {}
        return np.array([numbers.setdefault(each.document, len(numbers)) for each in self.examples], int)

    @cached_property
    def by_document(self) -> list[np.ndarray]:
        """The places of each document's examples."""
        return np.split(np.argsort(self.documents, kind="stable"), np.bincount(self.documents).cumsum()[:-1])

    @cached_property
    def n_targets(self) -> np.ndarray:
        """The targets in each example."""
        return np.array([int((each.targets != IGNORE_INDEX).sum()) for each in self.examples], int)

    @property
    def tokens(self) -> int:
        return sum(each.size for each in self.examples)

    @property
    def longest(self) -> int:
        """The tokens in its longest example."""
        return max((each.size for each in self.examples), default=0)

    @property
    def checksum(self) -> int:
        """Of which documents were drawn, and what is scored in them."""
        documents = np.array([each.document for each in self.examples])
        return zlib.crc32(documents.tobytes() + torch.cat([each.targets for each in self.examples]).numpy().tobytes())

    @cached_property
    def wanted(self) -> np.ndarray:
        """All its targets, in order."""
        found = (e.targets[e.targets != IGNORE_INDEX] if e.values is None else e.values[None] for e in self.examples)
        return torch.cat([*found]).numpy()

    def mean(self, sums: Sequence[np.ndarray], seed: int) -> Estimate:
        """The means over targets of some quantities, from each example's sums."""
        return ratio(np.array(sums), self.n_targets, self.documents, seed)

    def plan_batches(self, tokens: int = BATCH_TOKENS) -> list[list[int]]:
        """The examples of each batch. Like lengths go together, so that little is padding."""
        lengths = [each.size for each in self.examples]
        order, plan = iter(sorted(range(len(self)), key=lambda at: -lengths[at])), []
        for longest in order:
            plan.append([longest, *islice(order, max(tokens // lengths[longest] - 1, 0))])
        return plan

    def batch(self, places: Sequence[int]) -> Batch:
        chosen = [self.examples[at] for at in places]
        targets = pad_sequence([each.targets for each in chosen], batch_first=True, padding_value=IGNORE_INDEX)
        scored = targets != IGNORE_INDEX
        owners = np.asarray(places)[scored.nonzero()[:, 0].numpy()]
        values = [each.values for each in chosen if each.values is not None]
        wanted = torch.stack(values) if values else targets[scored]
        with torch.autocast("cpu", enabled=False):  # Whisper's features are made with PyTorch.
            return Batch(self.prepare([each.inputs for each in chosen]), scored, wanted, owners, self.task)

    def batches(self, tokens: int = BATCH_TOKENS) -> Iterator[Batch]:
        return map(self.batch, self.plan_batches(tokens))

    def probe_batch(self) -> Batch:
        """The shortest example alone, on which to check a model."""
        return self.batch([min(range(len(self)), key=lambda at: self.examples[at].size)])

    def select(self, places: Iterable[int]) -> "Corpus":
        return replace(self, examples=[self.examples[at] for at in places])

    def take_tokens(self, tokens: int) -> "Corpus":
        """The first examples, up to the one that reaches so many tokens."""
        lengths = np.cumsum([each.size for each in self.examples])
        return self.select(range(min(int(lengths.searchsorted(tokens)) + 1, len(self))))

    def parts(self, shares: Sequence[float]) -> np.ndarray:
        """For each example, the part that its document goes to. The parts get about these shares of the targets."""
        sizes = np.bincount(self.documents, self.n_targets)
        filled, parts = np.zeros(len(shares)), np.zeros(len(sizes), int)
        for document, size in enumerate(sizes):
            parts[document] = np.argmin(filled / shares)
            filled[parts[document]] += size
        return parts[self.documents]

    def split(self, *shares: float) -> list["Corpus"]:
        parts = self.parts(shares)
        return [self.select(np.flatnonzero(parts == part)) for part in range(len(shares))]

    def check_size(self, documents: int, targets: int, unit: str) -> "Corpus":
        """Refuse a corpus that is too small to be fitted on one part and scored on another."""
        found = len(set(self.documents))
        if found < documents or self.n_targets.sum() < targets:
            raise InputError(
                f"It gives too little: {self.n_targets.sum():,} {unit} in {found:,} distinct "
                f"document{'s' * (found != 1)}, where {targets:,} in {documents} are needed. Give more, or raise "
                "--max-tokens. Long running text is cut into documents if it is in a .txt file."
                + "".join(f" {each}" for each in self.notices)
            )
        return self


def concatenate(corpora: Sequence[Corpus]) -> Corpus:
    """All their examples as one corpus."""
    return replace(corpora[0], examples=[example for each in corpora for example in each.examples])


def take_within_budget(tokens: int, examples: Iterable[Example]) -> list[Example]:
    """The first of `examples` that have a target, while they stay within so many tokens."""
    taken = []
    for example in examples:
        if (example.targets != IGNORE_INDEX).any():
            if (tokens := tokens - example.size) < 0:
                break
            taken.append(example)
    return taken
