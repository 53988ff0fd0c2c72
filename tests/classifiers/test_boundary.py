"""Input conversion and settings that the contract suite does not cover."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

import difnb
from difnb.classifiers.base import Classification, Classifier
from difnb.data import synthetic
from difnb.data.containers import convert_images, convert_labels
from difnb.experiments.reference import get_reference_labels
from difnb.utils import validation

IMAGE = np.random.default_rng(0).integers(256, size=(8, 6, 3), dtype=np.uint8)
TENSOR = torch.tensor(IMAGE).permute(2, 0, 1).contiguous()


@pytest.mark.parametrize(
    "labels",
    [
        torch.tensor([3, 1]),
        torch.tensor([[3], [1]]),
        [[3], [1]],
        list(torch.tensor([3, 1])),
        pd.Series([3, 1], index=[1, 0], dtype="category"),
        pd.DataFrame({"label": [3, 1]}),
    ],
)
def test_label_containers_convert_to_one_dimensional_array(labels):
    assert repr(convert_labels(labels, "labels")) == repr(np.array([3, 1]))


@pytest.mark.parametrize("labels, message", [(np.eye(2), "argmax"), (pd.DataFrame({"a": [1], "b": [2]}), "one column")])
def test_labels_with_several_columns_are_rejected(labels, message):
    with pytest.raises(ValueError, match=message):
        convert_labels(labels, "labels")


@pytest.mark.parametrize("images", [TENSOR[None], TENSOR[None] / 255, [TENSOR], torch.tensor(IMAGE)[None], {0: TENSOR}.values()])
def test_image_tensors_convert_to_uint8_arrays(images):
    np.testing.assert_array_equal(convert_images(images), [IMAGE])


@pytest.mark.parametrize(
    "images, message",
    [
        (TENSOR, "one C×H×W image or 3 grayscale"),
        (IMAGE.transpose(2, 0, 1), "one C×H×W image or 3 grayscale"),
        (IMAGE, "got one image"),
        (TENSOR[None] / 127.5 - 1, "undo its normalization"),
        (torch.zeros(1, 3, 8, 3), "channel axis"),
    ],
)
def test_ambiguous_images_are_rejected(images, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert_images(images)


def test_directory_with_labels_is_rejected(clip, tmp_path):
    with pytest.raises(ValueError, match="load_data"):
        difnb.LinearProbe(clip).fit(tmp_path, ["a", "b"])


def test_user_subclass_methods_are_wrapped(three_class_data):
    class FirstLabelClassifier(Classifier):
        def __init__(self, margin=1):
            self.margin = margin

        def fit(self, X, y):
            self.classes_ = y[[0, 1]]
            self.had_gradients_ = torch.is_grad_enabled()
            return self

        def classify(self, X):
            scores = np.tile([0, self.margin], (len(X), 1))
            return Classification(self.classes_, scores, scores, np.zeros(len(X)))

    with torch.inference_mode():
        classifier = FirstLabelClassifier().fit(three_class_data.images[:2], y=pd.Series(["a", "b"], index=[1, 0]), groups=[0, 1])
    assert classifier.had_gradients_
    assert classifier.predict(iter(three_class_data.images[:1])).tolist() == ["a"]
    classifier.margin = 2
    with pytest.raises(NotFittedError, match="margin"):
        classifier.predict(three_class_data.images[:1])
    assert classifier.fit(three_class_data.images[:2], ["c", "d"]).predict(three_class_data.images[:1]).tolist() == ["c"]


def test_failed_fit_does_not_accept_changed_settings(clip, three_class_data):
    probe = difnb.LinearProbe(clip).fit(three_class_data.images[:2], ["a", "b"]).set_params(alpha=-1)
    with pytest.raises(ValueError, match="alpha must be"):
        probe.fit(three_class_data.images[:2], ["a", "b"])
    with pytest.raises(NotFittedError, match="alpha"):
        probe.predict(three_class_data.images[:1])


def test_too_many_classes_are_rejected_before_any_image_is_read(clip, monkeypatch):
    monkeypatch.setattr(validation, "MAX_CLASS_COUNT", 2)
    for function in (difnb.LinearProbe(clip).fit, difnb.choose, lambda x, y: difnb.ZeroShotCLIP(clip, y).predict(x)):
        with pytest.raises(ValueError, match="number of classes"):
            function(["absent.png"] * 3, list("abc"))


def test_screening_errors_and_explain_work_in_inference_mode(model, garments):
    classifier = difnb.ZeroShot(model, synthetic.GARMENTS, evaluator=difnb.Race(max_draws=4))
    image = garments[0][0]
    with torch.inference_mode():
        tensor = torch.tensor(image)
        scores = classifier.classify([tensor]).scores
        errors = classifier.errors(pd.Series([image], index=[5]), 1)
        explanation = classifier.explain(tensor, steps=1)
    np.testing.assert_allclose(scores, classifier.classify([image]).scores, rtol=1e-5)
    np.testing.assert_allclose(errors, classifier.errors([image], 1), rtol=1e-5)
    assert explanation.winner == classifier.classes_[scores.argmin()]


def test_set_params_updates_nested_evaluator_settings(model):
    classifier = difnb.ZeroShot(model, ["bag", "coat"])
    assert classifier.set_params(evaluator__z=1.5, evaluator__max_draws=8).evaluator == difnb.Race(1.5, max_draws=8)
    classifier.set_params(evaluator=difnb.Hierarchical(["bag", "coat"]), evaluator__beam=1, evaluator__within__z=3)
    assert classifier.evaluator.beam == 1
    assert [race.z for race in classifier.evaluator.within] == [3, 3]
    with pytest.raises(ValueError, match="Invalid parameter 'zz'"):
        classifier.set_params(evaluator__zz=1)


def test_roc_auc_is_correct_for_unsorted_zero_shot_classes(clip, three_class_data):
    data = three_class_data.only(["Sandal", "Coat"])
    assert cross_val_score(difnb.ZeroShotCLIP(clip, data.classes), data.images, data.labels, cv=2, scoring="roc_auc").mean() == 1


@pytest.mark.parametrize("stride", [1, -1])
def test_reference_labels_are_found_in_any_class_order(model, stride, monkeypatch):
    test_set = difnb.load_data("fashion-mnist").test.subset(slice(100))
    classifier = difnb.ZeroShot(model, test_set.classes[::stride], evaluator=difnb.Staged([5, 1], [50, 500]), seed=2**31)
    monkeypatch.setattr(difnb.ZeroShot, "classify", None)
    labels = get_reference_labels(classifier, test_set.images, Path(__file__).parents[2] / "results").label
    assert np.mean(labels == test_set.labels) > 0.8
