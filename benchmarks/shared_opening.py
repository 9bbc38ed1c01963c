"""`SFTTrainer`'s loss at a third of its cost on short chats: no padding, and a batch's system prompt computed once."""

import numpy as np
import torch
from trl.data_utils import common_prefix_length

ROW = 500
"""About the most tokens that are put side by side."""


def shared_loss(model, inputs, num_items_in_batch=None):
    """Stands in for `trainer.compute_loss`."""
    lengths = inputs["attention_mask"].sum(1).tolist()
    rows = [(inputs["input_ids"][at, :n].tolist(), inputs["labels"][at, :n]) for at, n in enumerate(lengths)]
    groups = np.array_split(range(len(rows)), min(-(-sum(lengths) // ROW), len(rows)))
    total = sum(summed_loss(model, *zip(*(rows[at] for at in group), strict=True)) for group in groups)
    return total / (inputs["labels"][:, 1:] != -100).sum()


def summed_loss(model, rows, labels):
    ids = rows[0][: common_prefix_length(min(rows), max(rows)) - 1]
    opening, paths = len(ids), []
    for row in rows:
        paths.append(torch.tensor([*range(opening), *range(len(ids), len(ids) + len(row) - 1 - opening)]))
        ids = ids + row[opening:-1]
    positions, sees = torch.zeros(len(ids), dtype=torch.long), torch.zeros(len(ids), len(ids), dtype=torch.bool)
    for path in paths:
        positions[path], sees[path[:, None], path] = torch.arange(len(path)), True
    targets = torch.cat([each[1:] for each in labels])
    places, owners = torch.cat(paths)[targets != -100].unique(return_inverse=True)
    given = {"position_ids": positions[None], "attention_mask": sees.tril()[None, None], "logits_to_keep": places}
    logits = model(input_ids=torch.tensor([ids]), use_cache=False, **given).logits[0]
    return -logits.float().log_softmax(1)[owners, targets[targets != -100]].sum()
