"""Linear readouts, and the solvers that fit them. Nothing here knows about tasks or phases."""

from pentimento.linear.cloud import Cloud, as_cloud, varying
from pentimento.linear.forms import AFFINE, FORMS, Form, form_with, unit_rows, with_equal_rows, without_bias
from pentimento.linear.gaussian import class_means, class_statistics, discriminant, padded
from pentimento.linear.outliers import DEAFENING, calm, loud_directions, quietened
from pentimento.linear.readout import Probe, Readout, resized
from pentimento.linear.ridge import fit_ridge
from pentimento.linear.search import fit_by_descent, fit_roughly, held_out, ranks_in_groups
from pentimento.linear.softmax import Softmax
from pentimento.linear.solver import Design, Operator
