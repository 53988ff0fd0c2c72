"""The closed-form head, against explicit refits and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.covariance import ShrunkCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from difnb.classifiers.discriminant import compute_held_out_distances, compute_means, compute_whitening, fit_term_weights
from difnb.classifiers.probe_head import SHRINKAGE, fit_head


def generate_features(class_indices, view_count, width, seed=0):
    """Features (N, views, width) around class means that do not depend on `seed`."""
    means = torch.randn(int(class_indices.max()) + 1, width, generator=torch.Generator().manual_seed(100))
    noise = torch.randn(len(class_indices), view_count, width, generator=torch.Generator().manual_seed(seed))
    return 0.4 * means[class_indices, None] + noise


def test_held_out_distances_match_refits():
    class_indices = torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 3])
    groups = torch.tensor([0, 0, 1, 2, 2, 3, 4, 4, 4, 5, 6])  # groups 2 and 4 span two classes, and group 6 is a whole class
    features = generate_features(class_indices, 2, 7).double()
    residuals = (features - compute_means(features.mean(1), class_indices)[class_indices, None]).flatten(0, 1)
    ridge = residuals.square().sum() / (len(residuals) - 1) * torch.eye(7)
    whitened_features = features @ compute_whitening(residuals)
    distances = compute_held_out_distances(whitened_features, class_indices, groups, whitened_features[:, :1])[:, 0]
    for index, group in enumerate(groups):
        class_rows = [features[(groups != group) & (class_indices == label)].flatten(0, 1) for label in range(4)]
        remaining_residuals = torch.cat([rows - rows.mean(0) for rows in class_rows])
        differences = features[index, 0] - torch.stack([rows.mean(0) for rows in class_rows])
        expected = (differences @ torch.linalg.inv(remaining_residuals.T @ remaining_residuals + ridge) * differences).sum(1)
        torch.testing.assert_close(distances[index], expected.nan_to_num(nan=torch.inf))


@pytest.mark.parametrize("width", [10, 100], ids=["primal", "dual"])
def test_head_matches_scikit_learn(width):
    class_indices = torch.arange(40) % 4
    features = generate_features(class_indices, 1, width)
    head = fit_head(features, [width], class_indices, torch.arange(40))
    ridge_ratio = SHRINKAGE * width / 39
    covariance = ShrunkCovariance(shrinkage=ridge_ratio / (1 + ridge_ratio))
    reference_classifier = LinearDiscriminantAnalysis(solver="lsqr", covariance_estimator=covariance).fit(
        features[:, 0], class_indices
    )
    queries = generate_features(class_indices, 1, width, seed=1)[:, 0]
    logits = (queries @ head.weights + head.biases).numpy()
    expected = reference_classifier.decision_function(queries)
    correlation = np.corrcoef((logits - logits[:, :1]).ravel(), (expected - expected[:, :1]).ravel())[0, 1]
    assert correlation > 0.9999


def test_small_classes_retain_recall():
    class_indices = torch.tensor([0, 1, *[2, 3] * 40])
    head = fit_head(generate_features(class_indices, 1, 200), [200], class_indices, torch.arange(82))
    targets = torch.arange(400) % 4
    predictions = (generate_features(targets, 1, 200, seed=1)[:, 0] @ head.weights + head.biases).argmax(1)
    assert (predictions == targets)[targets < 2].float().mean() > 0.6


def test_duplicates_do_not_inflate_held_out_accuracy():
    class_indices = torch.arange(60) % 3
    features = torch.randn(30, 1, 100, generator=torch.Generator().manual_seed(0)).repeat(2, 1, 1)
    head = fit_head(features, [100], class_indices, torch.arange(60) % 30)
    assert (head.held_out_logits.argmax(1) == class_indices).float().mean() < 0.55


def test_term_weights_recover_generating_weights():
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(3, 3000, 5))
    mask = np.arange(5) < 4
    targets = np.where(mask, 2 * terms[0] + 0.5 * terms[1] + rng.gumbel(size=(3000, 5)), -np.inf).argmax(1)
    np.testing.assert_allclose(fit_term_weights(terms, targets, [1, 1, 1], mask), [2, 0.5, 0], atol=0.12)
