"""What a kind of head can express, and the nearest readout that it can hold."""

from dataclasses import dataclass, replace

import numpy as np

from pentimento.common.linear.readout import Readout


@dataclass(frozen=True)
class HeadForm:
    """A kind of head: whether it has a bias, keeps all its rows at one norm, and normalises its input."""

    name: str
    biased: bool = False
    equal_rows: bool = False
    normalised: bool = False

    def transform_features(self, features: np.ndarray) -> np.ndarray:
        """Return the features that the head's weight multiplies."""
        return normalise_rows(features) if self.normalised else features

    def weight(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` as the head applies them. If all must have one norm, it is their mean norm."""
        return normalise_rows(rows) * np.linalg.norm(rows, axis=1).mean() if self.equal_rows else rows


AFFINE = HeadForm("affine", biased=True)
FORMS = {
    form.name: form
    for form in (
        AFFINE,
        HeadForm("linear"),
        HeadForm("equal rows", equal_rows=True),
        HeadForm("normalised affine", biased=True, normalised=True),
        HeadForm("normalised linear", normalised=True),
        HeadForm("cosine", equal_rows=True, normalised=True),
    )
}


def find_form(*, biased: bool = False, equal_rows: bool = False, normalised: bool = False) -> HeadForm:
    """Look up the form with these properties. A head with a bias has rows of any norm."""
    wanted = (biased, equal_rows and not biased, normalised)
    return next(form for form in FORMS.values() if (form.biased, form.equal_rows, form.normalised) == wanted)


def normalise_rows(table: np.ndarray) -> np.ndarray:
    """Scale each row to unit norm. A row of zeros stays zero."""
    return table / np.linalg.norm(table, axis=1, keepdims=True).clip(min=1e-12)


def fold_bias_into_weight(readout: Readout, constant_direction: np.ndarray) -> Readout:
    """Fold the bias into the weight, along a direction in which the features are always about 1."""
    weight = readout.weight + np.outer(readout.bias, constant_direction)
    return replace(readout, weight=weight, bias=np.zeros(len(readout.bias)))


def equalise_row_norms(weight: np.ndarray, length: float) -> np.ndarray:
    """Return rows of norm `length` that rank the classes as `weight` does, given no more classes than features.

    Adding one vector to every row changes no ranking, so the rows are centred on a point equally far from all.
    """
    centred = weight - weight.mean(0)
    squared_norms = (centred**2).sum(1)
    circumcentre = np.linalg.lstsq(2 * centred, squared_norms - squared_norms.mean(), rcond=1e-8)[0]
    rows = centred - circumcentre

    # Lengthening the rows in a direction outside their span, and not by scaling, keeps the logits' size too.
    span = np.linalg.svd(centred, full_matrices=False)[2][: len(rows) - 1]
    least_used_feature = (span**2).sum(0).argmin()
    orthogonal = np.eye(1, span.shape[1], least_used_feature)[0]
    orthogonal -= span.T @ (span @ orthogonal)
    shortfall = length**2 - (rows**2).sum(1).max()
    if shortfall > 0 and np.linalg.norm(orthogonal) > 1e-6:
        rows = rows + np.sqrt(shortfall) * orthogonal / np.linalg.norm(orthogonal)
    return length * normalise_rows(rows)
