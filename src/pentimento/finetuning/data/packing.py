"""Packing several examples into one sequence, so that a prefix which they share is computed once.

The examples form a prefix tree, and the sequence has one position for each of its nodes. Two examples with the same
system prompt `S1 S2` are packed like this:

    input_ids       S1  S2  A1  A2  B1  B2  B3
    position_ids     0   1   2   3   2   3   4

The attention mask lets each token see only its ancestors, so the model computes what it would for each example alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from pentimento.finetuning.data.corpus import BATCH_TOKENS, IGNORE_INDEX, Batch, Corpus, Example

# Attention is computed between all the tokens of a sequence, so on a CPU longer sequences waste more than they save.
PACKED_LENGTH = 320
# A sequence whose examples share a long prefix may be longer, up to this.
MAX_ROW_LENGTH = 2048
# Examples whose prompts agree in this many tokens have a context in common, such as a list of tools.
_CONTEXT_TOKENS = 96

# The parent of an example's first token.
_ROOT = -1


class _PrefixTree:
    """A tree of the tokens of some examples, in which they share the nodes of a common prefix that is not scored.

    Each attribute has one entry per node. Nodes are numbered in the order in which they were added.

    Attributes:
        token_ids: The node's token.
        targets: The node's target, or `IGNORE_INDEX`.
        example_indices: The index in the corpus of the example that added the node.
        paths: The nodes from the first token of that example down to the node itself.
        n_common: The number of nodes that all the examples share. It is one number, and 0 for an empty tree.
    """

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.targets: list[int] = []
        self.example_indices: list[int] = []
        self.paths: list[list[int]] = []
        self.n_common = 0
        self._shared_nodes: dict[tuple[int, int], int] = {}  # By parent node and token id.

    def __len__(self) -> int:
        return len(self.token_ids)

    def add(self, example: Example, example_index: int) -> None:
        """Add the tokens of an example. Those after its last target are left out, since nothing reads them."""
        token_ids = example.inputs["input_ids"].tolist()
        targets = example.targets.tolist()
        scored_positions = [position for position, target in enumerate(targets) if target != IGNORE_INDEX]

        n_earlier_nodes = len(self)
        path: list[int] = []
        for position in range(scored_positions[-1] + 1):
            parent = path[-1] if path else _ROOT
            key = (parent, token_ids[position])
            # A node has one target and one example, so nothing is shared from the first target on.
            is_shareable = position < scored_positions[0]
            if is_shareable and key in self._shared_nodes:
                path.append(self._shared_nodes[key])
                continue

            node = len(self)
            path.append(node)
            if is_shareable:
                self._shared_nodes[key] = node
            self.token_ids.append(token_ids[position])
            self.targets.append(targets[position])
            self.example_indices.append(example_index)
            self.paths.append(path.copy())

        # The first example's nodes are numbered by their positions.
        n_shared_with_first = sum(node == position and node < n_earlier_nodes for position, node in enumerate(path))
        self.n_common = min(self.n_common, n_shared_with_first) if n_earlier_nodes else scored_positions[0]

    def to_batch(self) -> Batch:
        """Flatten the tree into a batch of one sequence."""
        n_nodes = len(self)
        attention_mask = np.full((n_nodes, n_nodes), -np.inf, dtype=np.float32)  # It is added to the attention scores.
        for node, path in enumerate(self.paths):
            attention_mask[node, path] = 0
        position_ids = [len(path) - 1 for path in self.paths]
        inputs = {
            "input_ids": torch.tensor([self.token_ids]),  # (1, n_nodes)
            "position_ids": torch.tensor([position_ids]),  # (1, n_nodes)
            "attention_mask": torch.tensor(attention_mask)[None, None],  # (1, 1, n_nodes, n_nodes)
        }

        targets = torch.tensor([self.targets])
        example_indices = torch.tensor([self.example_indices])
        loss_mask = targets != IGNORE_INDEX  # (1, n_nodes)
        return Batch(inputs, loss_mask, targets[loss_mask], example_indices[loss_mask].numpy())


@dataclass(frozen=True)
class PackedCorpus(Corpus):
    """A corpus in which each batch is one packed sequence.

    Attributes:
        max_packed_length: The most tokens in a packed sequence whose examples have no prefix in common.
        max_row_length: The most tokens in any packed sequence.
    """

    max_packed_length: int = PACKED_LENGTH
    max_row_length: int = PACKED_LENGTH

    def plan_batches(self, tokens: int = BATCH_TOKENS) -> list[list[int]]:
        """Group the examples into packed sequences of about `tokens` tokens, and return their indices.

        A sequence may be longer by twice the prefix that all its examples share. Otherwise a long system prompt would
        leave room for only one example. Examples stay in their order, except that those with one context go together.
        An example that is longer than any packed sequence gets a batch of its own, and those batches come first.
        """
        max_length = min(tokens, self.max_packed_length)
        by_context: dict[tuple[int, ...], list[int]] = {}
        unpacked_batches = []
        for index, example in enumerate(self.examples):
            if len(example.targets) > self.max_row_length:
                unpacked_batches.append([index])
            else:
                by_context.setdefault(_find_context(example), []).append(index)

        packed_batches: list[list[int]] = []
        tree = _PrefixTree()
        for index in chain.from_iterable(by_context.values()):
            # How much an example adds is known only once it is in the tree.
            tree.add(self.examples[index], index)
            if packed_batches and len(tree) <= min(max_length + 2 * tree.n_common, self.max_row_length):
                packed_batches[-1].append(index)
            else:
                tree = _PrefixTree()
                tree.add(self.examples[index], index)
                packed_batches.append([index])
        return unpacked_batches[::-1] + packed_batches

    def make_batch(self, indices: Sequence[int]) -> Batch:
        """Pack the examples at `indices` into one sequence."""
        if len(indices) == 1:
            return super().make_batch(indices)
        tree = _PrefixTree()
        for index in indices:
            tree.add(self.examples[index], index)
        return tree.to_batch()


def _find_context(example: Example) -> tuple[int, ...]:
    """Return the first tokens of a long prompt, and none of a short one."""
    if (example.targets[:_CONTEXT_TOKENS] != IGNORE_INDEX).any():
        return ()
    return tuple(example.inputs["input_ids"][:_CONTEXT_TOKENS].tolist())
