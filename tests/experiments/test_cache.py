"""Cache hits, invalidation, corruption and eviction."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import difnb
from difnb.experiments import cache
from difnb.experiments.cache import ResultCache
from difnb.utils import source_hash

NO_WORK = {"fits": 0, "images": 0}
PREDICTIONS_ONLY = {"fits": 0, "images": 3}
FIT_AND_PREDICTIONS = {"fits": 1, "images": 3}


@pytest.fixture(scope="module")
def support_set():
    return difnb.load_data("digits").only(["one", "two"]).train.subset(slice(4))


@pytest.fixture(scope="module")
def query_set():
    return difnb.load_data("digits").only(["one", "two"]).test.subset(slice(3))


@pytest.fixture(scope="module")
def predict(model, support_set, query_set):
    """Returns the label and forward pass count of each test image, through a new `ResultCache` on `directory`."""

    def predict(directory, support=support_set, test=query_set, **settings):
        tif = difnb.TiF(model, steps=1, evaluator=difnb.Exhaustive(1)).set_params(**settings)
        return ResultCache(directory).load_or_predict(tif, support, test).frame[["label", "calls"]].values.tolist()

    return predict


@pytest.fixture(scope="module")
def warm_directory(predict, tmp_path_factory):
    directory = tmp_path_factory.mktemp("warm-cache")
    predict(directory)
    return directory


@pytest.fixture
def directory(warm_directory, tmp_path):
    """A cache that contains the fit and the predictions of `predict`'s defaults."""
    return shutil.copytree(warm_directory, tmp_path / "cache")


@pytest.fixture
def counts(monkeypatch):
    """The numbers of TiF's fits and classified images."""
    counts = dict(NO_WORK)
    fit = difnb.TiF.fit
    classify = difnb.TiF.classify

    def count_fit(self, images, labels):
        counts["fits"] += 1
        return fit(self, images, labels)

    def count_classify(self, images):
        counts["images"] += len(images)
        return classify(self, images)

    monkeypatch.setattr(difnb.TiF, "fit", count_fit)
    monkeypatch.setattr(difnb.TiF, "classify", count_classify)
    return counts


def flip_pixel_bit(data):
    images = [np.array(image) for image in data.images]
    images[1][0, 0] ^= 1
    return replace(data, images=images)


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({}, NO_WORK),
        ({"batch_size": 7}, NO_WORK),
        ({"scale": 0.5}, PREDICTIONS_ONLY),
        ({"evaluator": difnb.Exhaustive(2)}, PREDICTIONS_ONLY),
        ({"seed": 1}, FIT_AND_PREDICTIONS),
        ({"rank": 2}, FIT_AND_PREDICTIONS),
    ],
)
def test_setting_invalidates_only_dependent_results(predict, directory, counts, settings, expected):
    predict(directory, **settings)
    assert counts == expected


def test_changed_test_image_invalidates_one_prediction(predict, directory, counts, query_set):
    predict(directory, test=flip_pixel_bit(query_set))
    assert counts == {"fits": 0, "images": 1}


def test_changed_support_image_invalidates_fit(predict, directory, counts, support_set):
    predict(directory, support=flip_pixel_bit(support_set))
    assert counts == FIT_AND_PREDICTIONS


def test_model_path_does_not_invalidate_cache(predict, directory, counts, model, tmp_path):
    predict(directory, model=difnb.load_model(shutil.copytree(model.path, tmp_path / "copy")))
    assert counts == NO_WORK


def test_model_weights_invalidate_fit(predict, directory, counts, model, tmp_path):
    model_directory = shutil.copytree(model.path, tmp_path / "copy")
    weights_file = "unet/diffusion_pytorch_model.safetensors"
    weights = load_file(model.path / weights_file)
    weights["conv_in.bias"][0] += 1e-3
    save_file(weights, model_directory / weights_file)
    predict(directory, model=difnb.load_model(model_directory))
    assert counts == FIT_AND_PREDICTIONS


def test_model_config_invalidates_fit(predict, directory, counts, create_edited_model):
    predict(directory, model=difnb.load_model(create_edited_model("vae/config.json", scaling_factor=0.5)))
    assert counts == FIT_AND_PREDICTIONS


@pytest.mark.parametrize("module, expected", [("difnb.evaluators.race", FIT_AND_PREDICTIONS), ("difnb.baselines.coop", NO_WORK)])
def test_only_imported_modules_invalidate_fit(predict, directory, counts, monkeypatch, module, expected):
    hash_modules = source_hash.hash_imported_modules

    def hash_edited_modules(module_name):
        return {name: "edited" if name == module else digest for name, digest in hash_modules(module_name).items()}

    monkeypatch.setattr(source_hash, "hash_imported_modules", hash_edited_modules)
    predict(directory)
    assert counts == expected


def define_evaluator(timestep):
    """Return a new class whose code depends on `timestep`, as if a notebook cell were edited and rerun."""

    @dataclass(frozen=True)
    class SingleTimestep:
        loss: str = "l2"

        def run(self, context):
            t = np.array([timestep])
            accumulator = difnb.ScoreAccumulator(context.candidates)
            accumulator.add_errors((yield difnb.ScoreRequest(context.candidates, t, t)))
            return accumulator

    return SingleTimestep


def define_weighting(exponent):
    def weight_by_signal(alpha_bar, delta):
        return alpha_bar**exponent

    return weight_by_signal


@pytest.mark.usefixtures("isolated_registries")
@pytest.mark.parametrize(
    "build_settings",
    [
        lambda constant: {"evaluator": difnb.register_evaluator(define_evaluator(constant))()},
        lambda constant: {
            "evaluator": difnb.Hierarchical(["one", "two"], difnb.register_evaluator(define_evaluator(constant))())
        },
        lambda constant: {"weights": difnb.register_weighting(define_weighting(constant))},
        lambda constant: {"weights": difnb.register_weighting(define_weighting(constant)).__name__},
    ],
    ids=["evaluator", "nested evaluator", "weighting function", "weighting name"],
)
def test_edited_registered_code_invalidates_predictions(predict, directory, counts, build_settings):
    predict(directory, **build_settings(1))
    predict(directory, **build_settings(1))
    assert counts == PREDICTIONS_ONLY
    predict(directory, **build_settings(2))
    assert counts == {"fits": 0, "images": 6}


@pytest.mark.parametrize("settings", [{"evaluator": define_evaluator(1)()}, {"weights": define_weighting(1)}])
def test_unregistered_code_runs_uncached(predict, tmp_path, counts, settings):
    predict(tmp_path, **settings)
    assert counts == FIT_AND_PREDICTIONS
    assert not list(tmp_path.iterdir())


def define_classifier(class_index):
    class ConstantClassifier(difnb.Classifier):
        def __init__(self, seed=0):
            self.seed = seed

        def fit(self, images, labels):
            self.classes_ = np.unique(labels)
            return self

        def classify(self, images):
            scores = np.ones((len(images), len(self.classes_)))
            scores[:, class_index] = 0
            return difnb.Classification(self.classes_, scores, scores.astype(int), np.zeros(len(images), int))

    return ConstantClassifier


@pytest.mark.usefixtures("isolated_registries")
def test_edited_registered_classifier_invalidates_predictions(support_set, query_set, tmp_path):
    def predict_constant(class_index):
        classifier = difnb.register_classifier(define_classifier(class_index))()
        return ResultCache(tmp_path).load_or_predict(classifier, support_set, query_set).frame

    original = predict_constant(0)
    assert set(original.label) == {"one"}
    assert predict_constant(0).seconds.equals(original.seconds)
    assert set(predict_constant(1).label) == {"two"}


def test_cache_round_trip_preserves_tuple_labels(clip, support_set, tmp_path):
    data = replace(support_set, labels=[(label, 1) for label in support_set.labels], classes=[("one", 1), ("two", 1)], tree=None)
    for _ in range(2):
        assert ResultCache(tmp_path).load_or_predict(difnb.LinearProbe(clip), data, data).frame.label.tolist() == data.labels


def test_interrupted_run_resumes_after_last_chunk(predict, warm_directory, tmp_path, counts, monkeypatch):
    classify = difnb.TiF.classify

    def interrupt_second_chunk(self, images):
        if counts["images"]:
            raise InterruptedError
        return classify(self, images)

    monkeypatch.setattr(cache, "CHUNK_SIZE", 2)
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(difnb.TiF, "classify", interrupt_second_chunk)
        predict(tmp_path)
    assert predict(tmp_path) == predict(warm_directory)
    assert counts == FIT_AND_PREDICTIONS


@pytest.mark.parametrize(
    "corrupt", [lambda content: content[: len(content) // 2], lambda content: content.replace(b"one", b"two") + b" "]
)
def test_corrupt_entries_are_recomputed_once(predict, directory, counts, corrupt):
    expected = predict(directory)
    for path in filter(os.path.isfile, directory.rglob("*")):
        path.write_bytes(corrupt(path.read_bytes()))
    assert predict(directory) == expected
    assert predict(directory) == expected
    assert counts == FIT_AND_PREDICTIONS


def test_full_disk_warns_and_stores_nothing(predict, warm_directory, tmp_path, counts, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(os, "fsync", raise_disk_full)
        predictions = predict(tmp_path)
    assert predictions == predict(warm_directory)
    predict(tmp_path)
    assert counts == {"fits": 2, "images": 6}


def test_least_recently_used_fit_is_evicted(model, support_set, tmp_path, counts):
    result_cache = ResultCache(tmp_path)

    def count_new_fits(seed):
        previous_count = counts["fits"]
        result_cache.load_or_fit(difnb.TiF(model, steps=1, seed=seed), support_set)
        return counts["fits"] - previous_count

    count_new_fits(0)
    result_cache.max_fit_bytes = int(2.5 * sum(path.stat().st_size for path in tmp_path.glob("*/classifier/*")))
    assert [count_new_fits(seed) for seed in (1, 0, 2, 0, 1)] == [1, 0, 1, 0, 1]


def test_concurrent_runs_compute_once(predict, tmp_path, counts):
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(predict, [tmp_path, tmp_path])
    assert first == second
    assert counts == FIT_AND_PREDICTIONS
