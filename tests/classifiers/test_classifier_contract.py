"""The contract of every classifier. A new classifier requires an entry in `FACTORIES`."""

import copy
import json
import pkgutil
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV

import difnb
from difnb.classifiers.base import Classifier
from difnb.classifiers.storage import INDEX_FILE, compute_checksum
from difnb.data.images import convert_to_pil
from difnb.models.base import PretrainedModel
from difnb.utils.registry import TYPES

CLASSES = ["Sandal", "Bag", "Coat"]  # not sorted
EVALUATOR = difnb.Exhaustive(2)
FACTORIES = {
    "ZeroShot": lambda model, clip, classes: difnb.ZeroShot(model, classes, evaluator=EVALUATOR),
    "TiF": lambda model, clip, classes: difnb.TiF(model, steps=1, text_learning_rate=1e-3, evaluator=EVALUATOR),
    "LearnedPrompts": lambda model, clip, classes: difnb.LearnedPrompts(
        model, epochs=1, optimiser="published", learning_rate=1e-3, held_out=0, evaluator=EVALUATOR
    ),
    "Cascade": lambda model, clip, classes: difnb.Cascade(
        difnb.LinearProbe(clip, alpha=0.01), difnb.ZeroShot(model, classes, evaluator=EVALUATOR), keep=5, sure=0.9, folds=1
    ),
    "ZeroShotCLIP": lambda model, clip, classes: difnb.ZeroShotCLIP(clip, classes),
    "LinearProbe": lambda model, clip, classes: difnb.LinearProbe(clip),
    "DiffusionProbe": lambda model, clip, classes: difnb.DiffusionProbe(model, augment=False),
    "Ensemble": lambda model, clip, classes: difnb.Ensemble(clip, model=False),
    "GDA": lambda model, clip, classes: difnb.GDA(clip),
    "TipAdapter": lambda model, clip, classes: difnb.TipAdapter(clip, epochs=1, views=2),
    "CaFo": lambda model, clip, classes: difnb.CaFo(clip, clip, model, generated=0, epochs=1, views=1),
    "CLIPAdapter": lambda model, clip, classes: difnb.CLIPAdapter(clip, epochs=2, views=1),
    "CoOp": lambda model, clip, classes: difnb.CoOp(clip, epochs=2, views=1),
    "CoCoOp": lambda model, clip, classes: difnb.CoCoOp(clip, epochs=1, views=1),
    "MaPLe": lambda model, clip, classes: difnb.MaPLe(clip, epochs=1, views=1),
}


@pytest.fixture(scope="module")
def table(tmp_path_factory, garments):
    """Three image files of each class. The first six rows are the support set."""
    directory = tmp_path_factory.mktemp("images")
    images, labels = garments
    rows = []
    for shot_index in range(3):
        for label in CLASSES:
            image = images[np.flatnonzero(np.array(labels) == label)[shot_index]]
            path = directory / ("support" if shot_index < 2 else "test") / f"{len(rows)}.png"
            path.parent.mkdir(exist_ok=True)
            convert_to_pil(image).save(path)
            rows.append((str(path), label))
    return pd.DataFrame(rows, columns=["path", "label"])


@pytest.fixture(scope="module")
def query_paths(table):
    return table.path[6:].tolist()


@pytest.fixture(scope="module", params=list(FACTORIES))
def create_classifier(request, model, clip):
    return lambda classes=CLASSES: FACTORIES[request.param](model, clip, classes)


@pytest.fixture(scope="module")
def reference_classifier(create_classifier, table):
    return create_classifier().fit(table.path[:6].tolist(), table.label[:6].tolist())


@pytest.fixture(scope="module")
def expected_scores(reference_classifier, query_paths):
    return reference_classifier.classify(query_paths).scores


@pytest.fixture
def fitted_classifier(reference_classifier):
    return copy.deepcopy(reference_classifier)


def read_tensor(paths):
    return torch.stack([torch.tensor(np.array(convert_to_pil(path))).permute(2, 0, 1) for path in paths])


def get_models(classifier):
    return [value for value in classifier.get_params().values() if isinstance(value, PretrainedModel)]


def assert_same_scores(classifier, images, expected):
    np.testing.assert_allclose(classifier.classify(images).scores, expected, rtol=1e-4, atol=1e-4)


def test_factories_cover_every_concrete_classifier():
    for module in pkgutil.walk_packages(difnb.__path__, "difnb."):
        import_module(module.name)
    classes = [Classifier]
    for cls in classes:
        classes += cls.__subclasses__()
    concrete_classes = {cls for cls in classes if cls.__module__.startswith("difnb.") and cls.__init__ is not object.__init__}
    assert concrete_classes == {TYPES[name] for name in FACTORIES}


def test_series_index_is_ignored(create_classifier, table, expected_scores):
    support = table[:6].sample(frac=1, random_state=0)
    queries = table[6:].set_axis([2, 0, 1])
    classifier = create_classifier().fit(support.path, support[["label"]], groups=support.path)
    assert_same_scores(classifier, queries.path, expected_scores)
    expected_accuracy = np.mean(classifier.classes_[expected_scores.argmin(1)] == CLASSES)
    assert classifier.score(queries[["path"]], queries.label) == expected_accuracy


def test_tensors_and_column_labels_work_in_inference_mode(create_classifier, table, query_paths, expected_scores):
    with torch.inference_mode():
        classifier = create_classifier().fit(read_tensor(table.path[:6]), table.label[:6].to_numpy()[:, None])
        assert_same_scores(classifier, read_tensor(query_paths) / 255, expected_scores)
    assert_same_scores(classifier, query_paths, expected_scores)


def test_directory_tuple_array_and_iterator_give_equal_scores(fitted_classifier, query_paths, expected_scores):
    directory = query_paths[0].removesuffix("6.png")
    for images in (directory, tuple(query_paths), np.array(query_paths), iter(query_paths)):
        with torch.no_grad():
            assert_same_scores(fitted_classifier, images, expected_scores)


def test_unordered_containers_are_rejected(fitted_classifier, query_paths):
    with pytest.raises(TypeError, match="set, which has no order"):
        fitted_classifier.predict(set(query_paths))
    with pytest.raises(TypeError, match="got a dict"):
        fitted_classifier.score(query_paths, dict(zip(query_paths, CLASSES, strict=True)))


def test_probability_columns_match_sorted_classes(reference_classifier, query_paths, expected_scores):
    with torch.inference_mode():
        probabilities = reference_classifier.predict_proba(query_paths)
    assert reference_classifier.classes_.tolist() == ["Bag", "Coat", "Sandal"]
    np.testing.assert_allclose(probabilities.sum(1), 1)
    np.testing.assert_array_equal(probabilities.argmax(1), expected_scores.argmin(1))
    assert reference_classifier.predict_proba([]).shape == (0, 3)


def test_changed_setting_takes_effect_or_requires_refit(fitted_classifier, query_paths, expected_scores):
    changes = {"probe__alpha": 1.0, "learning_rate": 0.5, "alpha": 1.0, "template": "a sketch of {}", "seed": 1}
    name = next(name for name in changes if name in fitted_classifier.get_params())
    original_value = fitted_classifier.get_params()[name]
    fitted_classifier.set_params(**{name: changes[name]})
    if fitted_classifier.NEEDS_FIT:
        with pytest.raises(NotFittedError, match=name):
            fitted_classifier.predict_proba(query_paths)
    else:
        assert not np.allclose(fitted_classifier.classify(query_paths).scores, expected_scores)
    assert_same_scores(fitted_classifier.set_params(**{name: original_value}), query_paths, expected_scores)


def test_assigned_model_takes_effect_or_requires_refit(fitted_classifier, query_paths, tmp_path):
    estimator = getattr(fitted_classifier, "probe", fitted_classifier)
    name = "model" if getattr(estimator, "model", None) else "encoder"
    wide_image = Image.open(query_paths[0]).resize((96, 32))
    original_scores = fitted_classifier.classify([wide_image]).scores
    setattr(estimator, name, getattr(estimator, name).with_framing("pad"))
    if fitted_classifier.NEEDS_FIT:
        with pytest.raises(NotFittedError, match=name):
            fitted_classifier.predict(query_paths)
        with pytest.raises(NotFittedError, match=name):
            fitted_classifier.save(tmp_path)
    else:
        assert not np.allclose(fitted_classifier.classify([wide_image]).scores, original_scores)


def test_calibrate_rejects_support_images(fitted_classifier, table):
    images = [*table.path[6:], Image.open(table.path[0]).resize((56, 56))]
    if fitted_classifier.NEEDS_FIT:
        with pytest.raises(ValueError, match="1 of the 4 images are support images"):
            fitted_classifier.calibrate(images, [*CLASSES, CLASSES[0]])
    assert fitted_classifier.calibrate(table.path[6:], table.label[6:]).calibration_.fitted_on == 3


def test_save_and_load_preserve_probabilities_after_directory_rename(reference_classifier, query_paths, tmp_path):
    expected = reference_classifier.predict_proba(query_paths)
    reference_classifier.save(tmp_path / "old")
    with torch.inference_mode():
        loaded_classifier = difnb.load((tmp_path / "old").rename(tmp_path / "new"), *get_models(reference_classifier))
    assert loaded_classifier.classes_.tolist() == reference_classifier.classes_.tolist()
    assert not hasattr(loaded_classifier, "support_latents_")
    assert loaded_classifier.get_params().keys() == reference_classifier.get_params().keys()
    assert not any(value.is_inference() for value in vars(loaded_classifier).values() if isinstance(value, torch.Tensor))
    np.testing.assert_allclose(loaded_classifier.predict_proba(query_paths), expected, atol=1e-5)


def remove_input_settings(directory):
    """Remove the keys that the model references of format 1 lack."""

    def filter_keys(node):
        return {key: value for key, value in node.items() if key not in ("framing", "latent_side")}

    index = json.loads((directory / INDEX_FILE).read_text(), object_hook=filter_keys)
    index["checksum"] = compute_checksum({key: index[key] for key in ("classifier", "weights")})
    (directory / INDEX_FILE).write_text(json.dumps(index))


def test_default_framing_resizes_and_format_1_references_crop(reference_classifier, query_paths, tmp_path):
    centre, *margins = (np.array(convert_to_pil(path).resize((32, 32))) for path in query_paths)
    padding = np.zeros_like(centre[:, :8])
    wide_images = [np.hstack([margin[:, 8:], padding, centre, padding, margin[:, :-8]]) for margin in margins]
    assert not np.allclose(*reference_classifier.classify(wide_images).scores)
    reference_classifier.save(tmp_path)
    remove_input_settings(tmp_path)
    assert_same_scores(
        difnb.load(tmp_path, *get_models(reference_classifier)),
        wide_images,
        reference_classifier.classify([centre, centre]).scores,
    )


def test_grid_search_score_matches_direct_fit(create_classifier, table, expected_scores):
    classifier = create_classifier()
    name = next(name for name in ("seed", "keep", "template") if name in classifier.get_params())
    split = [(np.arange(6), np.arange(6, 9))]
    search = GridSearchCV(clone(classifier), {name: [getattr(classifier, name)]}, cv=split, refit=False, error_score="raise")
    expected_accuracy = np.mean(np.array(sorted(CLASSES))[expected_scores.argmin(1)] == CLASSES)
    assert search.fit(table.path, table.label).best_score_ == expected_accuracy


def test_class_imbalance_preserves_minority_recall(create_classifier, garments):
    images, labels = garments
    classes = ["Sneaker", "Sandal"]
    minority_images, majority_images = (images[np.array(labels) == name] for name in classes)
    queries = [*minority_images[-12:], *majority_images[-12:]]
    targets = np.repeat(classes, 12)

    def measure_recalls(start, majority_count):
        support = [*minority_images[start : start + 2], *majority_images[start : start + majority_count]]
        classifier = create_classifier(classes).fit(support, np.repeat(classes, [2, majority_count]))
        return recall_score(targets, classifier.predict(queries), labels=classes, average=None)

    balanced_recalls, imbalanced_recalls = (np.mean([measure_recalls(start, count) for start in (0, 2)], 0) for count in (2, 40))
    assert imbalanced_recalls[0] >= balanced_recalls[0] - 0.25
    assert imbalanced_recalls.mean() >= balanced_recalls.mean() - 0.1  # the sampling error of 24 images
