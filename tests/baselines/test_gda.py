"""GDA against scikit-learn, and on duplicate support images."""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.covariance import ShrunkCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import difnb
from difnb.splits import few_shot


def test_labels_equal_scikit_learn_with_the_same_shrinkage(clip):
    digits = difnb.load_data("digits")
    support = few_shot(digits.train, 4)
    test_set = digits.test.subset(slice(100))
    features = [
        F.normalize(torch.stack([encoded_image.latent for encoded_image in clip.encode_sources(split.images)]))
        for split in (support, test_set)
    ]
    width = features[0].shape[1]
    covariance = ShrunkCovariance(shrinkage=width / (width + len(support) - 1))  # proportional to (n-1)·S + tr(S)·I
    oracle = LinearDiscriminantAnalysis("lsqr", covariance_estimator=covariance).fit(features[0].double(), support.labels)
    actual = difnb.GDA(clip, names=False).fit(support.images, support.labels).predict(test_set.images)
    assert actual.tolist() == oracle.predict(features[1].double()).tolist()


def test_duplicate_support_images_do_not_change_scores(clip, garments):
    images = list(garments[0][:30])
    labels = garments[1][:30]
    expected = difnb.GDA(clip).fit(images, labels).classify(garments[0][30:40]).scores
    actual = difnb.GDA(clip).fit(images * 2, labels * 2).classify(garments[0][30:40]).scores
    np.testing.assert_allclose(actual, expected, atol=1e-3)
