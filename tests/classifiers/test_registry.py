"""Evaluators, classifiers and weightings that are defined outside the package."""

import json
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

import difnb
from difnb.experiments.cache import ResultCache
from difnb.scoring.driver import BatchDriver

PLUGIN_SOURCE = """
from dataclasses import dataclass

import numpy as np

import difnb


@difnb.register_evaluator
@dataclass(frozen=True)
class SingleTimestep:
    timestep: int = 300
    loss: str = "l2"

    def run(self, context):
        timesteps = np.array([self.timestep])
        errors = yield difnb.ScoreRequest(context.candidates, timesteps, timesteps)
        accumulator = difnb.ScoreAccumulator(context.candidates)
        accumulator.add_errors(context.weights[timesteps] * errors)
        return accumulator


@difnb.register_weighting
def linear_signal(alpha_bar, delta):
    return alpha_bar


@difnb.register_classifier
class NearestMean(difnb.Classifier):
    fit_count = 0
    means_: np.ndarray

    def __init__(self, power=2):
        self.power = power

    def fit(self, images, labels):
        NearestMean.fit_count += 1
        self.classes_ = np.unique(labels)
        self.means_ = np.stack([flatten_images(images)[labels == label].mean(0) for label in self.classes_])
        return self

    def classify(self, images):
        scores = (np.abs(flatten_images(images)[:, None] - self.means_) ** self.power).mean(2)
        return difnb.Classification(self.classes_, scores, np.ones(scores.shape, int), np.zeros(len(scores), int))


def flatten_images(images):
    return np.stack([np.asarray(image, float).ravel() for image in images])
"""
LOAD_SCRIPT = """
import json, sys, numpy as np, difnb
try:
    difnb.load("NearestMean")
except ValueError as error:
    message = str(error)
assert "example_plugin" not in sys.modules
import example_plugin
images = np.load("images.npy")
scores = {name: difnb.load(name).classify(images).scores.tolist() for name in ("NearestMean", "TiF")}
print(json.dumps(scores | {"message": message}))
"""


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    (directory / "example_plugin.py").write_text(PLUGIN_SOURCE)
    return directory


@pytest.fixture(scope="module")
def plugin(plugin_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(plugin_directory)
        yield import_module("example_plugin")


@pytest.fixture(scope="module")
def classifiers(plugin, model):
    tif = difnb.TiF(model, steps=2, evaluator=plugin.SingleTimestep(200), weights=plugin.linear_signal)
    return {"NearestMean": plugin.NearestMean(power=1), "TiF": tif}


def test_registered_types_load_in_a_new_process(classifiers, plugin_directory, three_class_data):
    images = np.stack([np.asarray(image) for image in three_class_data.images])
    np.save(plugin_directory / "images.npy", images)
    expected = {}
    for name, classifier in classifiers.items():
        classifier.fit(images, three_class_data.labels).save(plugin_directory / name, calibrate=False)
        expected[name] = classifier.classify(images).scores
    output = json.loads(subprocess.check_output([sys.executable, "-c", LOAD_SCRIPT], cwd=plugin_directory))
    assert "'NearestMean' is not registered" in output["message"]
    for name, scores in expected.items():
        np.testing.assert_allclose(output[name], scores, rtol=1e-5)


def test_registered_classifier_is_cached_by_its_config(plugin, three_class_data, tmp_path):
    initial_count = plugin.NearestMean.fit_count
    fitted_classifier = ResultCache(tmp_path).load_or_fit(plugin.NearestMean(power=1), three_class_data)
    cached_classifier = ResultCache(tmp_path).load_or_fit(plugin.NearestMean(power=1), three_class_data)
    assert plugin.NearestMean.fit_count == initial_count + 1
    np.testing.assert_array_equal(fitted_classifier.means_, cached_classifier.means_)
    ResultCache(tmp_path).load_or_fit(plugin.NearestMean(power=3), three_class_data)
    assert plugin.NearestMean.fit_count == initial_count + 2


def test_registered_evaluator_is_cached_by_its_config(plugin, model, three_class_data, tmp_path, monkeypatch):
    def get_predictions(timestep):
        classifier = difnb.ZeroShot(model, three_class_data.classes, evaluator=plugin.SingleTimestep(timestep))
        return ResultCache(tmp_path).load_or_predict(classifier, three_class_data.subset([]), three_class_data)[0]

    expected = get_predictions(200)
    monkeypatch.setattr(BatchDriver, "run_evaluations", lambda *arguments: 1 / 0)
    assert get_predictions(200).equals(expected)
    with pytest.raises(ZeroDivisionError):
        get_predictions(400)


def test_builtin_name_cannot_be_registered():
    with pytest.raises(ValueError, match="'Race' is already registered"):
        difnb.register_evaluator(type("Race", (), {"run": None}))


def test_unregistered_evaluator_cannot_be_saved(model, tmp_path):
    evaluator = type("Unregistered", (difnb.Exhaustive,), {})()
    with pytest.raises(TypeError, match="register_evaluator"):
        difnb.ZeroShot(model, ["bag", "coat"], evaluator=evaluator).save(tmp_path)
