"""What a kind of head can express, and the nearest readout that it can hold."""

from dataclasses import astuple, dataclass, replace

import numpy as np

from pentimento.common.linear.readout import Readout


@dataclass(frozen=True)
class Form:
    """Whether a head has a bias, keeps all its rows at one length, and reads features scaled to length one."""

    name: str
    biased: bool = False
    equal_rows: bool = False
    normalised: bool = False

    def reads(self, features: np.ndarray) -> np.ndarray:
        """The features that the head's weight multiplies."""
        return unit_rows(features) if self.normalised else features

    def weight(self, rows: np.ndarray) -> np.ndarray:
        """`rows` as the head applies them: where all have one length, it is their mean."""
        return unit_rows(rows) * np.linalg.norm(rows, axis=1).mean() if self.equal_rows else rows


AFFINE = Form("affine", biased=True)
FORMS = {
    form.name: form
    for form in (
        AFFINE,
        Form("linear"),
        Form("equal rows", equal_rows=True),
        Form("normalised affine", biased=True, normalised=True),
        Form("normalised linear", normalised=True),
        Form("cosine", equal_rows=True, normalised=True),
    )
}


def form_with(*, biased: bool = False, equal_rows: bool = False, normalised: bool = False) -> Form:
    """The form with these properties. One with a bias has rows of any length."""
    return next(form for form in FORMS.values() if astuple(form)[1:] == (biased, equal_rows and not biased, normalised))


def unit_rows(table: np.ndarray) -> np.ndarray:
    """Each row at length one. A row of zeros stays."""
    return table / np.linalg.norm(table, axis=1, keepdims=True).clip(min=1e-12)


def without_bias(readout: Readout, one: np.ndarray) -> Readout:
    """The bias moved into the weight, along a direction `one` in which the features are always about 1."""
    return replace(readout, weight=readout.weight + np.outer(readout.bias, one), bias=np.zeros(len(readout.bias)))


def with_equal_rows(weight: np.ndarray, length: float) -> np.ndarray:
    """Rows of one `length` that rank the classes as `weight` does, if there are no more classes than units.

    Adding one vector to every row changes no ranking, so the rows are centred on a point equally far from all.
    """
    rows = weight - weight.mean(0)
    squares = (rows**2).sum(1)
    rows = rows - np.linalg.lstsq(2 * rows, squares - squares.mean(), rcond=1e-8)[0]
    span = np.linalg.svd(weight - weight.mean(0), full_matrices=False)[2][: len(rows) - 1]
    aside = np.eye(1, span.shape[1], (span**2).sum(0).argmin())[0]
    aside -= span.T @ (span @ aside)
    if (spare := length**2 - (rows**2).sum(1).max()) > 0 and np.linalg.norm(aside) > 1e-6:
        rows = rows + np.sqrt(spare) * aside / np.linalg.norm(aside)  # This keeps the logits' size too.
    return length * unit_rows(rows)
