"""Conversations side by side in one row, as a tree: an opening that several share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from pentimento.finetuning.data.corpus import BATCH_TOKENS, IGNORE_INDEX, Batch, Corpus, Example

PACKED_LENGTH = 320
"""Attention is worked out between all the tokens of a row, so on a CPU longer rows waste more than they save."""


@dataclass
class _Tree:
    """A node is a token with all that comes before it, and its target. `paths` has each one's line of descent."""

    places: dict[tuple[int, int], int] = field(default_factory=dict)
    paths: list[list[int]] = field(default_factory=list)
    nodes: list[tuple[int, int, int]] = field(default_factory=list)

    def add(self, example: Example, owner: int) -> int:
        """Gives the number of nodes. Tokens after the last target are left out, since nothing reads them."""
        path, shares, end = [], True, int((example.targets != IGNORE_INDEX).nonzero()[-1]) + 1  # type: ignore[var-annotated]
        for token, target in zip(example.inputs["input_ids"].tolist(), example.targets[:end].tolist(), strict=False):
            shares, key = shares and target == IGNORE_INDEX, (path[-1] if path else -1, token)
            place = self.places.setdefault(key, len(self.nodes)) if shares else len(self.nodes)
            path = [*path, place]
            if place == len(self.nodes):
                self.nodes.append((token, target, owner))
                self.paths.append(path)
        return len(self.nodes)


@dataclass(frozen=True)
class PackedCorpus(Corpus):
    """Each token sees only its own example, and has the position that it would have alone."""

    row: int = PACKED_LENGTH

    def plan_batches(self, tokens: int = BATCH_TOKENS) -> list[list[int]]:
        """In the examples' own order."""
        plan: list[list[int]] = []
        tree = _Tree()
        for at, example in enumerate(self.examples):
            if len(example.targets) > PACKED_LENGTH:
                plan.insert(0, [at])
            elif tree.nodes and tree.add(example, at) <= min(tokens, self.row):
                plan[-1].append(at)
            else:
                (tree := _Tree()).add(example, at)
                plan.append([at])
        return plan

    def batch(self, places: Sequence[int]) -> Batch:
        if len(places) == 1:
            return super().batch(places)
        tree = _Tree()
        for at in places:
            tree.add(self.examples[at], at)
        (ids, targets, owners), mask = torch.tensor(tree.nodes).T, np.full((len(tree.nodes),) * 2, -np.inf, np.float32)
        for at, path in enumerate(tree.paths):
            mask[at, path] = 0
        positions, scored = torch.tensor([len(each) - 1 for each in tree.paths]), targets != IGNORE_INDEX
        inputs = {
            "input_ids": ids[None],
            "position_ids": positions[None],
            "attention_mask": torch.tensor(mask)[None, None],
        }
        return Batch(inputs, scored[None], targets[scored], owners[scored].numpy())
