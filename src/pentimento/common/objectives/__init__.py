"""What a task is: how its targets are checked, probed, scored and named. Nothing above this folder knows more."""

import re

from pentimento.common import InputError
from pentimento.common.objectives.balanced import Balanced
from pentimento.common.objectives.base import Objective
from pentimento.common.objectives.classification import Classification
from pentimento.common.objectives.multilabel import Multilabel
from pentimento.common.objectives.regression import Regression

CLASSIFICATION = Classification()
OBJECTIVES: dict[str, Objective] = {
    objective.name: objective for objective in (CLASSIFICATION, Balanced(), Regression(), Multilabel())
}


def get_objective(name: object, where: str = "objective") -> Objective:
    """Look up an objective by its name, in any case and with or without a hyphen. `where` is for the error."""
    key = re.sub(r"[-_\s]", "", str(name)).lower()
    if key not in OBJECTIVES:
        raise InputError(f"{where} is {name!r}; choose from {', '.join(OBJECTIVES)}.")
    return OBJECTIVES[key]
