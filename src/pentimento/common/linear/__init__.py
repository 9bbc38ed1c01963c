"""Linear readouts, and the solvers that fit them. Nothing here knows about tasks or phases."""

from pentimento.common.linear.cloud import Cloud, prepare_features, varying
from pentimento.common.linear.forms import AFFINE, FORMS, Form, form_with, unit_rows, with_equal_rows, without_bias
from pentimento.common.linear.gaussian import class_means, class_statistics, discriminant, padded
from pentimento.common.linear.outliers import DEAFENING, calm, loud_directions, quietened
from pentimento.common.linear.readout import Probe, Readout, resized
from pentimento.common.linear.ridge import fit_ridge
from pentimento.common.linear.search import fit_approximately, fit_with_lbfgs, held_out, ranks_in_groups
from pentimento.common.linear.softmax import Softmax
from pentimento.common.linear.solver import Design, Operator
