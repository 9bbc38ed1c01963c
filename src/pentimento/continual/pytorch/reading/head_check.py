"""The model is the judge: which layer a head reads, how, and whether that gives the model's own answers."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

import numpy as np
import torch
from torch import nn

from pentimento.common import InputError
from pentimento.common.linear import FORMS, Readout, form_with
from pentimento.common.objectives.base import Objective
from pentimento.common.pytorch.state import observing
from pentimento.continual.pytorch.reading.answers import Answers, Finish, finish_between, same_answers, tables_in
from pentimento.continual.pytorch.reading.calling import Call, Forward, Inputs, count_of, tensors_in
from pentimento.continual.pytorch.reading.examples import as_array
from pentimento.continual.pytorch.reading.features import OUTPUT, Pool, Tap, real_tokens
from pentimento.continual.pytorch.reading.heads import Linear, Parts, agree, check_rows, linear_of, precision_of
from pentimento.continual.pytorch.reading.layouts import OTHER_POOLS, POOLS, LayerAxes

_EXAMPLES = 13  # Enough to tell an affine finish from any other.


class Doubt(Enum):
    """Why a head cannot be taken to give the model's answers, and what settles that."""

    READS_NO_LAYER = (
        "The head of task '{task}' does not read any of the layers {layers}. Name the module that feeds it, or "
        "'<head name>:input'."
    )
    UNEXPLAINED = (
        "The head of task '{task}' does not give the model's own output. Give the module that makes the final logits, "
        "or a forward= that returns this head's. To record without a head, leave out head=."
    )
    NOT_RUN = (
        "The model never calls the head of task '{task}', so it cannot be checked which of the layers {layers} it "
        "reads. Give a forward= that applies the head."
    )


@dataclass
class Reading:
    """What was found of a head.

    Attributes:
        own: What the head itself computes, and `finish` what the model then does to that.
        layers: The layers that it reads, with `pool` if that is not the tap's own.
        answers: Where the model's own answers are, if they depend on this head.
        doubt: What could not be confirmed, if anything.
    """

    own: Linear
    finish: Finish
    layers: list[str] = field(default_factory=list)
    pool: str | None = None
    answers: Answers | None = None
    doubt: Doubt | None = None

    @property
    def linear(self) -> Linear:
        """The map from features to the model's answers."""
        if not self.finish.changes(len(self.own.bias)):
            return self.own
        columns, gain, offset = self.finish
        form = form_with(biased=True, normalised=self.own.form.normalised)
        return Linear(self.own.weight[columns] * gain[:, None], self.own.bias[columns] * gain + offset, form)

    def refuse_doubt(self, task: str, layers: list[str]) -> None:
        """Raise `InputError` unless the head is known to read one of the `layers`."""
        if self.doubt is not None:
            raise InputError(self.doubt.value.format(task=task, layers=layers))

    def classes(self, task: str, named: np.ndarray | None, objective: Objective, targets: np.ndarray) -> np.ndarray:
        """What each row of `linear` stands for, once that is known to fit the task's `targets`."""
        columns, rows = self.finish.columns, len(self.own.bias)
        classes = np.arange(objective.answers(len(columns))) if named is None else named
        if len(columns) < rows:  # The model keeps some of the head's rows. Labels may number either.
            if named is None and not np.isin(objective.labels(targets), classes).all():
                classes = columns
            elif named is not None and len(named) == rows:
                classes = named[columns]
        check_rows(task, len(columns), classes, named is not None, objective, targets)
        return classes


def read_head(
    tap: Tap,
    head: nn.Module | Parts,
    objective: Objective,
    batch: Inputs,
    forward: Forward | None,
    repool: bool = False,
) -> Reading:
    """Test a head on a batch. With `repool`, other ways to pool are tried if it reads no layer in the tap's own."""
    with observing(tap.model):
        trial = _Trial(tap, head, objective, batch, tap.call(forward))
        return trial.called(repool) if trial.received else trial.not_called()


class _Trial:
    """One small batch, run through the model with hooks on the head and on the modules like it."""

    def __init__(self, tap: Tap, head: nn.Module | Parts, objective: Objective, batch: Inputs, call: Call) -> None:
        self.tap, self.head, self.objective, self.call = tap, head, objective, call
        self.layouts, self.batch = tap.layouts(batch, call), tap.small(batch, call, _EXAMPLES)
        self.received: list[torch.Tensor] = []  # By the head,
        self.by_others: list[torch.Tensor] = []  # and by modules of its type, such as other tasks' heads.
        self.logits: list[torch.Tensor] = []
        with ExitStack() as stack:
            if isinstance(head, nn.Module):
                kind = nn.Linear if isinstance(head, nn.Linear) else type(head)
                for module in {head, *(module for module in tap.model.modules() if isinstance(module, kind))}:
                    into = self.received if module is head else self.by_others
                    stack.enter_context(module.register_forward_pre_hook(partial(_note, into), with_kwargs=True))
                stack.enter_context(head.register_forward_hook(lambda m, _, out: _note(self.logits, m, out)))
            self.raw = tap.raw(self.batch, call)
        self.tables = tables_in(self.raw.output, count_of(self.batch))
        self.precision = precision_of(*self.logits, *self.tables.values())
        self.features = dict(self._pooled(None))
        widths = [each.shape[-1] for each in self.received[-1:]] + [each.shape[1] for each in self.features.values()]
        own = linear_of(head, widths)
        self.reading = Reading(own, Finish.nothing(len(own.bias)))

    def called(self, repool: bool) -> Reading:
        """The head ran. Its logits are replaced by random ones, to see what the model makes of them."""
        reading, pools = self.reading, [None, *POOLS, *OTHER_POOLS] if repool and self.layouts else [None]
        self._follow_logits()
        if reading.doubt:
            return reading
        wanted = reading.answers.logits(reading.answers(self.raw.output)) if reading.answers else None
        for pool in pools:
            for own in (reading.own, self._normalising(reading.own)):
                candidate = Reading(own, reading.finish, [], pool, reading.answers)
                for layer, features in self._of_width(self._pooled(pool)):
                    if self._gives(candidate, layer, features, wanted, pool):
                        candidate.layers.append(layer)
                if candidate.layers:
                    return candidate
        reading.doubt = Doubt.READS_NO_LAYER
        return reading

    def not_called(self) -> Reading:
        """The model may use the head's weights itself, or give a layer to another task's head, or return it."""
        reading, own = self.reading, self.reading.own
        if not (fitting := dict(self._of_width(self.features.items()))):
            widths = {layer: values.shape[1] for layer, values in self.features.items()}
            raise InputError(f"The head takes {own.weight.shape[1]} features, but the layers have {widths}.")
        forms = [form for form in FORMS.values() if self.objective.exclusive and (form.biased or not own.bias.any())]
        for linear in (own, *(Linear(form.weight(own.weight), own.bias, form) for form in forms)):
            for place, layer in ((place, layer) for place in self.tables for layer in reversed(fitting)):
                for answers in (Answers(place, self.objective, True), Answers(place, self.objective)):
                    wanted = answers.logits(answers(self.raw.output))
                    if wanted.std(0).any() and same_answers(
                        linear(fitting[layer]), wanted, self.objective, self.precision
                    ):
                        return Reading(linear, reading.finish, [layer], answers=answers)
        passed_on = [as_array(each.float()) for each in (*self.by_others, *self.tables.values())]
        likely = []
        for layer, features in fitting.items():
            values = features, as_array(self.raw.values[layer])  # Another head may be given the tokens.
            if layer == OUTPUT or any(agree(a, b, self.precision) for a in values for b in passed_on):
                likely.append(layer)
        reading.layers, reading.doubt = likely[-1:], None if likely else Doubt.NOT_RUN
        return reading

    def _follow_logits(self) -> None:
        """Find the table of the output that depends on the head, and is no wider than it; and how it does."""
        assert isinstance(self.head, nn.Module)
        planted: list[torch.Tensor] = []

        def plant(module: nn.Module, given: object, output: object) -> None:
            logits = next(tensors_in(output))
            planted.append(logits.copy_(torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))).clone())

        with self.head.register_forward_hook(plant):
            output = self.call(self.batch)
        rows, reading = len(self.reading.own.bias), self.reading
        for place, table in tables_in(output, count_of(self.batch)).items():
            if table[0].numel() > rows or torch.equal(table, self.tables.get(place, table)):
                continue
            for logits in self._per_example(planted[-1].float()):
                for answers in (Answers(place, self.objective, True), Answers(place, self.objective)):
                    own = answers.logits(answers(output))
                    if finish := finish_between(logits, own, self.objective, self.precision):
                        reading.finish, reading.answers, reading.doubt = finish, answers, None
                        return
            if table[0].numel() == rows and not reading.answers:
                reading.answers, reading.doubt = Answers(place, self.objective), Doubt.UNEXPLAINED

    def _per_example(self, logits: torch.Tensor) -> Iterator[np.ndarray]:
        """The ways to get (examples, rows) from the logits of a head, which may have run on every token."""
        count = count_of(self.batch)
        if logits.ndim <= 2:
            yield from [as_array(logits.reshape(count, -1))] if len(logits) == count else []
            return
        for axis in (axis for axis in (0, 1) if logits.shape[axis] == count):
            for pool in (*POOLS[:3], *OTHER_POOLS[1:]):
                real = partial(real_tokens, self.call, self.batch, pool)
                yield as_array(LayerAxes(axis, logits.ndim - 1).pooled(logits, pool, real))

    def _gives(
        self, reading: Reading, layer: str, features: np.ndarray, wanted: np.ndarray | None, pool: str | None
    ) -> bool:
        """Whether the head, on these features, gives the model's answers; or its own logits, if they go nowhere."""
        if wanted is not None:
            return same_answers(reading.linear(features), wanted, self.objective, self.precision)
        logits = self.logits[-1].float()
        if logits.ndim > 2:  # Tokens are then pooled as the layer's are.
            with suppress(InputError):
                pooled = self.tap.pooled(layer, logits, self.layouts, self.batch, self.call, pool)
                return agree(reading.own(features), pooled, self.precision)
        return agree(reading.own(features), as_array(logits.reshape(len(logits), -1)), self.precision)

    def _normalising(self, own: Linear) -> Linear:
        """The head, if the model brings features to one length before it hands them over."""
        length = float(self.received[-1].float().norm(dim=-1).mean())
        form = form_with(biased=own.form.biased, equal_rows=own.form.equal_rows, normalised=True)
        return own if own.form.normalised else Linear(length * own.weight, own.bias, form)

    def _pooled(self, pool: Pool | None) -> Iterator[tuple[str, np.ndarray]]:
        for layer, value in self.raw.values.items():
            with suppress(InputError):
                yield layer, self.tap.pooled(layer, value, self.layouts, self.batch, self.call, pool)

    def _of_width(self, features: Iterable[tuple[str, np.ndarray]]) -> list[tuple[str, np.ndarray]]:
        return [(layer, each) for layer, each in features if each.shape[1] == self.reading.own.weight.shape[1]]


def _note(into: list[torch.Tensor], module: nn.Module, *given: object) -> None:
    into.extend(each.clone() for each in list(tensors_in(given))[:1])


def own_answers(
    tap: Tap, objective: Objective, batch: Inputs, forward: Forward | None, labels: np.ndarray
) -> Answers | None:
    """Without a head: the first table of the output, if it has a column for each of the labels 0, 1, 2, …"""
    call = tap.call(forward)
    with observing(tap.model):
        small = tap.small(batch, call, 3)
        place, table = next(iter(tables_in(call(small), count_of(small)).items()), (0, None))
    fits = table is not None and labels.tolist() == list(range(objective.answers(table[0].numel())))
    return Answers(place, objective) if fits else None


def answers_the_task(logits: np.ndarray, objective: Objective, targets: np.ndarray) -> bool:
    """Whether an output is a quarter of the way from a constant answer to a perfect one. Features would not be."""
    floor = objective.score(objective.constant(targets), logits, targets)
    score = objective.score(Readout.of_outputs(logits.shape[1], objective.labels(targets)), logits, targets)
    return score - floor > (1 - floor) / 4
