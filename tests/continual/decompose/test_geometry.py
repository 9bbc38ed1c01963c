import numpy as np
import pytest
from planted import rotation
from scipy.linalg import orthogonal_procrustes
from scipy.spatial import procrustes
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import log_loss

from pentimento.common.linear.procrustes import align
from pentimento.common.linear.readout import Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.continual.decompose.geometry import project_to_shared_plane
from pentimento.continual.decompose.importance import compute_unit_importance


@pytest.mark.parametrize(("examples", "units"), [(80, 6), (10, 15), (8, 40)])
def test_alignment_matches_scipy(examples, units):
    source, target = np.random.default_rng(units).normal(size=(2, examples, units))
    x, y = source - source.mean(0), target - target.mean(0)
    turn, overlap = orthogonal_procrustes(x, y)
    found = align(source, target)
    np.testing.assert_allclose(found(source), overlap / (x**2).sum() * x @ turn + target.mean(0), atol=1e-9)
    assert found.distance**2 == pytest.approx(procrustes(target, source)[2])
    kernels = x @ x.T, y @ y.T
    assert found.cka == pytest.approx(np.vdot(*kernels) / np.prod([np.linalg.norm(k) for k in kernels]))
    assert align(source, target, scaling="variance")(source).var(0).sum() == pytest.approx(target.var(0).sum())


@pytest.mark.parametrize("examples", [5, 30, 200])
def test_no_drift_gives_the_identity_on_new_points(examples):
    rng = np.random.default_rng(0)
    seen, new = rng.normal(size=(examples, 40)), rng.normal(size=(9, 40))
    seen[:, :7] = 0
    found = align(seen, seen)
    np.testing.assert_allclose(found(new), new, atol=1e-8)
    assert found.distance == 0


@pytest.mark.parametrize(("before", "after"), [(6, 9), (9, 6)])
def test_undoes_a_rotation_into_another_width(before, after):
    latent = np.random.default_rng(0).normal(size=(60, 6))
    old, new = latent @ rotation(before, 1)[:6], 3 * latent @ rotation(after, 2)[:6] + 5
    np.testing.assert_allclose(align(new[:40], old[:40])(new[40:]), old[40:], atol=1e-8)


def test_shared_plane_is_torgersons_scaling():
    means = np.random.default_rng(0).normal(size=(3, 4, 7))
    centring = np.eye(12) - 1 / 12
    values, vectors = np.linalg.eigh(-centring @ squareform(pdist(means.reshape(12, 7))) ** 2 @ centring / 2)
    expected = vectors[:, -2:] * np.sqrt(values[-2:])
    np.testing.assert_allclose(pdist(project_to_shared_plane(list(means)).reshape(12, 2)), pdist(expected))


def test_importance_is_the_rise_in_log_loss_under_masking():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(50, 4)).clip(min=0), rng.choice(list("abc"), 50)
    head = Readout(rng.normal(size=(3, 4)), rng.normal(size=3), np.array(list("cab")))

    def loss(x):
        odds = np.exp(head.logits(x))[:, [1, 2, 0]]
        return log_loss(labels, odds / odds.sum(1, keepdims=True))

    expected = [loss(features * mask) - loss(features) for mask in 1 - np.eye(4)]
    np.testing.assert_allclose(compute_unit_importance(CLASSIFICATION, head, features, labels), expected)
