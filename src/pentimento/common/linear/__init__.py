"""Linear readouts, and the solvers that fit them. Nothing here knows about tasks or phases."""

from pentimento.common.linear.features import PreparedFeatures, find_varying_columns, prepare_features
from pentimento.common.linear.forms import (
    AFFINE,
    FORMS,
    HeadForm,
    equalise_row_norms,
    find_form,
    fold_bias_into_weight,
    normalise_rows,
)
from pentimento.common.linear.gaussian import class_means, class_statistics, fit_lda, regularise_covariance
from pentimento.common.linear.many_classes import MANY_CLASSES
from pentimento.common.linear.outliers import (
    EXTREME_VARIANCE_RATIO,
    compute_damping_factors,
    find_dominant_directions,
    remove_outliers,
)
from pentimento.common.linear.readout import Probe, Readout, resize_columns
from pentimento.common.linear.ridge import fit_ridge
from pentimento.common.linear.search import (
    draw_ranks_in_groups,
    draw_validation_mask,
    fit_with_lbfgs,
)
from pentimento.common.linear.softmax import SoftmaxLoss
from pentimento.common.linear.solver import Design, Operator
