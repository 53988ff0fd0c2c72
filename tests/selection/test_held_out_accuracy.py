"""Near-duplicates, groups and class imbalance in cross-validation and calibration."""

import io
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images
from sklearn.metrics import balanced_accuracy_score

import difnb
from difnb.classifiers.calibration import Calibration
from difnb.classifiers.support_set import encode_support_set
from difnb.data.folds import create_folds
from difnb.data.images import convert_to_pil
from difnb.data.near_duplicates import compute_signatures, group_duplicates
from difnb.reporting.results import summarize_accuracy
from difnb.selection.balanced_accuracy import BalancedAccuracy


def create_near_duplicate(image, scale=1, quality=70):
    image = convert_to_pil(image)
    buffer = io.BytesIO()
    image.resize((round(scale * image.width), round(scale * image.height))).save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


@pytest.mark.parametrize("scale, quality", [(1, 40), (0.75, 75), (3, 75)])
def test_near_duplicate_is_grouped_only_with_its_original(garments, scale, quality):
    original_images = [*garments[0][:20], *load_sample_images().images]
    signatures = compute_signatures(
        [*original_images, *(create_near_duplicate(image, scale, quality) for image in original_images)]
    )
    assert group_duplicates(signatures).tolist() == [*range(22)] * 2


def test_distinct_digits_are_not_grouped():
    groups = group_duplicates(compute_signatures(difnb.load_data("digits").test.images[:500]))
    assert len(set(groups)) >= 490


def test_uniform_images_of_different_colours_are_not_grouped():
    images = [Image.new("RGB", (40, 40), colour) for colour in [(255, 0, 0), (0, 130, 0), (255, 0, 0)]]
    assert group_duplicates(compute_signatures(images)).tolist() == [0, 1, 0]


def test_support_set_groups_near_duplicates(clip, three_class_data):
    support = encode_support_set(
        clip, [*three_class_data.images[:3], create_near_duplicate(three_class_data.images[0], 2)], list("abba")
    )
    groups = support.groups[np.argsort(support.image_indices)]
    assert groups[0] == groups[3]
    assert len(set(groups)) == 3


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_groups_intact_and_train_on_every_class(seed):
    class_indices = np.repeat(range(5), [1, 2, 3, 14, 20])
    groups = np.random.default_rng(seed).integers(12, size=40)
    folds = create_folds(class_indices, seed, groups=groups)
    assert sum(len(test) for _, test in folds) > 25
    for train, test in folds:
        assert set(groups[train]).isdisjoint(groups[test])
        assert set(class_indices[train]) == set(range(5))


def test_near_duplicates_do_not_inflate_the_accuracy_of_random_labels(clip, garments):
    original_images = garments[0][np.array(garments[1]) == "Bag"][:24]
    images = [*original_images, *(create_near_duplicate(image, 2, 95) for image in original_images)]
    choice = difnb.choose(images, [0, 1] * 24, encoder=clip, model=False)
    row = choice.comparison.iloc[-1]
    assert row.value < 70
    assert row.ci_high - row.ci_low > 34  # the width for 24 independent images, not for 48


def test_choose_uses_the_given_groups(clip, three_class_data):
    patients = pd.Series(list("aabbccddeeff"), index=range(12, 0, -1))
    choice = difnb.choose(three_class_data.images, three_class_data.labels, groups=patients, encoder=clip, model=False)
    assert choice.classifier.support_.groups == np.repeat(range(6), 2).tolist()


def test_calibration_holds_out_groups_together(clip, three_class_data):
    order = np.argsort(three_class_data.labels, kind="stable")
    probe = difnb.LinearProbe(clip).fit(
        three_class_data.images[order], np.array(three_class_data.labels)[order], groups=list("aabbccddeeff")
    )
    with patch.object(difnb.LinearProbe, "classify", autospec=True, side_effect=difnb.LinearProbe.classify) as classify:
        probe.calibrate()
    assert [len(call.args[1]) for call in classify.call_args_list] == [6, 6]  # without groups: 6, 3 and 3


def test_groups_must_have_the_length_of_the_images(clip, three_class_data):
    with pytest.raises(ValueError, match="12 images but 2 groups"):
        difnb.LinearProbe(clip).fit(three_class_data.images, three_class_data.labels, groups=[0, 1])


def test_calibrate_rejects_a_result_on_support_images_after_load_and_partial_fit(model, three_class_data, tmp_path):
    tif = difnb.TiF(model, steps=1, evaluator=difnb.Exhaustive(1)).fit(three_class_data.images[:2], ["a", "b"])
    tif.partial_fit(three_class_data.images[2:3], ["c"]).save(tmp_path)
    loaded_tif = difnb.load(tmp_path, model)
    with pytest.raises(ValueError, match="3 of the 4 images"):
        loaded_tif.calibrate(loaded_tif.classify(three_class_data.images[:4]), list("abca"))


def test_choose_reports_balanced_accuracy_and_lists_untested_classes(clip, garments):
    sizes = {"Coat": 20, "Pullover": 3, "Bag": 1}
    images = [image for name, size in sizes.items() for image in garments[0][np.array(garments[1]) == name][:size]]
    labels = np.repeat(list(sizes), list(sizes.values()))
    choice = difnb.choose(images, labels, encoder=clip, model=False)
    assert choice.comparison.metric[0] == "balanced accuracy"
    assert choice.comparison.value.iloc[-1] == pytest.approx(
        100 * balanced_accuracy_score(labels[choice.held_out], choice.held_out_predictions)
    )
    assert "two independent examples: 'Bag'" in choice.reason


def test_ignoring_the_rare_class_lowers_the_metric():
    class_indices = np.repeat([0, 1], [40, 4])
    metric = BalancedAccuracy(class_indices, np.arange(44))
    assert metric.is_significantly_better(np.arange(44) >= 8, class_indices == 0, z=1)


def test_interval_of_balanced_classes_equals_scipy():
    is_correct = np.arange(20) < 17
    assert BalancedAccuracy(np.arange(20) % 2, np.arange(20)).summarize(is_correct) == pytest.approx(
        summarize_accuracy(is_correct)
    )


def test_calibration_weights_classes_equally():
    targets = np.repeat([0, 1, 1], [360, 20, 20])
    scores = np.eye(2)[np.repeat([1, 1, 0], [360, 20, 20])]  # class 0 is always correct, and class 1 half of the time
    draws = np.full(scores.shape, 16)
    calibration = Calibration(relative=False).fit(scores, draws, targets)
    assert np.exp(calibration.compute_log_probabilities(scores, draws))[0, 0] == pytest.approx(0.75, abs=0.01)
