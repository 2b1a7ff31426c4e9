"""Learners without gradients: task by task, each equals its fit on all the data at once."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestCentroid
from support import CLOSED_FORM, learner_of, small_case, train

from clbench import Diverged, Refused
from clbench_strategies import closed_form, ranpac

PIXELS, LABELS = load_digits(return_X_y=True)
# Equally many of each digit, as scikit-learn's discriminant adds the classes' priors.
ROWS = np.sort(np.concatenate([np.flatnonzero(digit == LABELS)[:60] for digit in range(10)]))
X, Y, TEST = PIXELS[ROWS] / 16, LABELS[ROWS], PIXELS[-300:] / 16
FIXED = {"ranpac.width": 150, "ranpac.ridge": 3}


@pytest.fixture(autouse=True)
def several_batches_and_panels(monkeypatch):
    monkeypatch.setattr(closed_form, "BATCH_SIZE", 50)
    monkeypatch.setattr(ranpac, "_PANEL", 64)


def fitted(strategy, settings=(), n_tasks=5, visits=None, setting="class"):
    given = {"data": ((X, Y), (TEST, LABELS[-300:])), "shuffle": False, "setting": setting}
    learner = learner_of(strategy, "split", given | {"n_tasks": n_tasks} | dict(settings))
    train(learner, visits or n_tasks)
    return learner


def scores(learner):
    return learner.run.model.network(torch.from_numpy(TEST)).detach().numpy()


@pytest.mark.parametrize(("name", "settings"), [("ncm", {}), ("slda", {}), ("ranpac", FIXED)])
@pytest.mark.parametrize("setting", ["class", "task"])
def test_task_by_task_equals_all_at_once(name, settings, setting):
    in_turn = fitted(name, settings, setting=setting)
    np.testing.assert_allclose(scores(in_turn), scores(fitted(name, settings, 1)), atol=1e-7)
    assert in_turn.scorer.score(in_turn.run.tasks[0])["accuracy"] > 0.7


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
def test_ncm_is_the_nearest_centroid():
    centroids = NearestCentroid().fit(X, Y)
    by_distance = scores(fitted("ncm", {"ncm.distance": "euclidean"})).argmax(1)
    assert np.array_equal(by_distance, centroids.predict(TEST))
    directions = centroids.centroids_ / np.linalg.norm(centroids.centroids_, axis=1, keepdims=True)
    np.testing.assert_allclose(scores(fitted("ncm")), TEST @ directions.T)


def test_slda_is_the_linear_discriminant():
    # scikit-learn shrinks toward the identity times the mean variance: the same, up to a factor.
    theirs = LinearDiscriminantAnalysis("lsqr", shrinkage=0.1).fit(X, Y)
    variance = np.trace(theirs.covariance_) / 64
    factor = 0.9 + 0.1 * variance
    ours = scores(fitted("slda", {"slda.shrinkage": 0.1 * variance / factor}))
    np.testing.assert_allclose(ours / factor, theirs.decision_function(TEST) - np.log(0.1))


@pytest.mark.parametrize("width", [0, 150])
def test_ranpac_is_ridge_regression_on_random_features(width):
    learner = fitted("ranpac", FIXED | {"ranpac.width": width})
    projection = [buffer.numpy() for buffer in learner.run.model.network.features.buffers()]
    h, tested = (np.maximum(x @ projection[0], 0) if width else x for x in (X, TEST))
    theirs = Ridge(3, fit_intercept=False).fit(h, np.eye(10)[Y])
    np.testing.assert_allclose(scores(learner), theirs.predict(tested), atol=1e-8)


@pytest.mark.parametrize("width", [60, 600])
def test_ranpac_chooses_the_ridge_that_fits_a_held_out_fifth_best(width):
    learner = fitted("ranpac", {"ranpac.width": width}, n_tasks=1)
    run, strategy = learner.run, learner.strategies["ranpac"]
    run.visit = 0
    order = torch.randperm(len(X), generator=run.generator("ridge")).numpy()
    h, y = strategy.features(torch.from_numpy(X[order])).numpy(), np.eye(10)[Y[order]]

    def error(ridge):
        predicted = Ridge(ridge, fit_intercept=False).fit(h[:480], y[:480]).predict(h[480:])
        return np.square(predicted - y[480:]).sum()

    best = min(10.0 ** np.arange(-3, 9), key=error)
    assert 1e-3 < best < 1e8
    fixed = fitted("ranpac", {"ranpac.width": width, "ranpac.ridge": best}, n_tasks=1)
    np.testing.assert_allclose(scores(learner), scores(fixed), atol=1e-9)


def test_a_class_is_never_predicted_before_it_is_seen():
    assert set(scores(fitted("slda", visits=2)).argmax(1)) == {0, 1, 2, 3}


def test_a_singular_covariance_is_explained():
    with pytest.raises(Diverged, match=r"Raise slda\.shrinkage"):
        fitted("slda", {"slda.shrinkage": 0})


def test_a_partner_that_could_do_nothing_is_refused():
    with pytest.raises(Refused, match="takes no gradient"):
        fitted("ncm+si")


@pytest.mark.parametrize("name", CLOSED_FORM)
def test_a_learner_without_gradients_sees_each_example_once(name):
    learner = learner_of(name, *small_case(name))
    (batches,), task = train(learner, 1, pause_every=1).batches, learner.run.tasks[0]
    seen, held = (torch.cat([b.x for b in own]) for own in (batches, task.batches(task.train)))
    assert sorted(seen.tolist()) == sorted(held.tolist())
