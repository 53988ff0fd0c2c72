"""`compare_classifiers` against scikit-learn, on bundled data and on a directory of images."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import difnb
from difnb.data.dataset import Splits
from difnb.reporting.results import COLUMNS
from difnb.splits import few_shot

MARKUP_NAME = r"=<b>_$\frac|"


def flatten_images(images):
    return np.stack([np.asarray(image, float).ravel() for image in images])


def build_nearest_neighbour():
    return make_pipeline(FunctionTransformer(flatten_images), KNeighborsClassifier(1))


@pytest.fixture(scope="module")
def digits():
    data = difnb.load_data("digits").only(["three", "five", "eight"])
    return Splits({"train": data.train, "test": data.test.subset(slice(24))})


@pytest.fixture(scope="module")
def comparison(digits, clip):
    classifiers = {
        "TiF": build_nearest_neighbour(),  # the name of a built-in method has no special meaning
        "probe": difnb.LinearProbe(clip),
        MARKUP_NAME: difnb.ZeroShotCLIP(clip, digits.classes),
    }
    return difnb.compare_classifiers(classifiers, digits, shots=[1, 4], seeds=[1, 2])


@pytest.fixture
def image_directory(tmp_path, write_image):
    for label in ("cat", "dog"):
        for index in range(6):
            write_image(tmp_path / f"animals/{label}/{index}.png")
    return tmp_path / "animals"


def test_rows_start_with_results_csv_columns(comparison):
    assert list(comparison.rows)[: len(COLUMNS)] == COLUMNS


@pytest.mark.parametrize("shots", [1, 4])
@pytest.mark.parametrize("seed", [1, 2])
def test_value_equals_direct_fit(comparison, digits, clip, shots, seed):
    support = few_shot(digits.train, shots, seed)
    values = comparison.rows.set_index(["shots", "seed"]).loc[shots, seed].set_index("method").value
    for method, classifier in {"TiF": build_nearest_neighbour(), "probe": difnb.LinearProbe(clip, seed=seed)}.items():
        expected = classifier.fit(support.images, support.labels).score(digits.test.images, digits.test.labels)
        assert values[method] == pytest.approx(100 * expected)


def test_zero_shot_classifier_has_one_row_per_seed(comparison):
    rows = comparison.rows[comparison.rows.method == MARKUP_NAME]
    assert rows[["shots", "seed"]].values.tolist() == [[0, 1], [0, 2]]


def test_loss_is_difference_from_first_classifier(comparison):
    rows = comparison.rows.set_index(["method", "shots", "seed"]).sort_index()
    np.testing.assert_allclose(rows.loss["probe"], rows.value["TiF"] - rows.value["probe"])


def test_zero_shot_classifier_is_paired_with_every_shot_count(comparison):
    values = comparison.rows.query("seed == 1").set_index(["method", "shots"]).value
    losses = comparison.differences.query("seed == 1").set_index(["method", "shots"]).loss
    np.testing.assert_allclose(losses[MARKUP_NAME], values["TiF"] - values[MARKUP_NAME, 0])


def test_table_shows_mean_and_standard_deviation(comparison):
    values = comparison.rows.query("method == 'TiF' and shots == 4").value
    assert comparison.table.set_index("method").loc["TiF", "4-shot"] == f"{values.mean():.1f} ± {values.std():.1f}"


def test_plot_shows_mean_by_shots(comparison):
    ax = comparison.plot(Figure().subplots())
    expected = comparison.rows.query("method == 'probe'").groupby("shots").value.mean()
    np.testing.assert_allclose(ax.lines[1].get_xydata(), expected.reset_index())
    assert [text.get_text() for text in ax.get_legend().texts] == ["TiF", "probe", MARKUP_NAME]


def test_saved_files_have_values_and_escaped_names(comparison, tmp_path):
    comparison.save(tmp_path)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "results.csv").value, comparison.rows.value, rtol=1e-5)
    assert f"'{MARKUP_NAME}" in pd.read_csv(tmp_path / "comparison.csv").method.tolist()
    assert r"=\<b\>\_\$\\frac\|" in (tmp_path / "comparison.md").read_text("utf-8")
    assert r"=\textless{}b\textgreater{}\_\$\textbackslash{}frac\textbar{}" in (tmp_path / "comparison.tex").read_text("utf-8")
    assert "<b>_" not in comparison._repr_html_()


def test_save_does_not_overwrite_unrelated_file(comparison, tmp_path):
    (tmp_path / "results.csv").write_text("user data")
    with pytest.raises(FileExistsError, match="results.csv"):
        comparison.save(tmp_path)


@pytest.mark.parametrize("shots, expected_test_count", [(1, 6), (4, 4), (5, 2)])
def test_data_without_test_split_holds_out_images(image_directory, shots, expected_test_count):
    rows = difnb.compare_classifiers({"1-NN": build_nearest_neighbour()}, difnb.load_data(image_directory), shots).rows
    assert rows[["dataset", "n_test"]].values.tolist() == [["animals", expected_test_count]]


def test_validation_split_replaces_missing_test_split(digits):
    data = Splits({"train": digits.train, "val": digits.test})
    comparison = difnb.compare_classifiers({"1-NN": build_nearest_neighbour()}, data, 1)
    assert comparison.predictions.target.tolist() == digits.test.labels


def test_ways_restricts_zero_shot_classes_of_a_copy(digits, clip):
    classifier = difnb.ZeroShotCLIP(clip, digits.classes)
    predictions = difnb.compare_classifiers({"names": classifier}, digits, seeds=range(3), ways=2).predictions
    for _, group in predictions.groupby("seed"):
        assert set(group.label) <= set(group.target)
    assert classifier.classes == digits.classes


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"classifiers": {}}, "at least one classifier"),
        ({"classifiers": [difnb.LinearProbe()]}, "must be a dict"),
        ({"classifiers": {"probe": difnb.LinearProbe}}, "must be an instance"),
        ({"classifiers": {"names": difnb.ZeroShotCLIP(None, ["cat", "bird"])}}, "lacks these classes of data: dog"),
        ({"shots": 6}, "at least 7 images per class"),
        ({"shots": []}, "shots must contain"),
        ({"shots": 0}, "needs a support set"),
        ({"seeds": [-1]}, "seeds must be"),
        ({"n_test": 0}, "n_test must be"),
        ({"reference": "absent"}, "reference must be one of probe"),
    ],
)
def test_invalid_argument_is_rejected(image_directory, arguments, message):
    defaults = {"classifiers": {"probe": difnb.LinearProbe()}, "data": image_directory, "shots": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        difnb.compare_classifiers(**defaults | arguments)


@pytest.mark.slow
@pytest.mark.usefixtures("isolated_registries")
def test_ray_worker_receives_registered_weighting_and_shares_cache(digits, model, tmp_path):
    ray = pytest.importorskip("ray")
    difnb.register_weighting(lambda alpha_bar, delta: alpha_bar, name="signal")
    classifiers = {"TiF": difnb.TiF(model, steps=2, weights="signal", evaluator=difnb.Exhaustive(2))}
    try:
        remote = difnb.compare_classifiers(classifiers, digits, 1, n_test=6, cache=tmp_path, cluster=1)
    finally:
        ray.shutdown()
    cached = difnb.compare_classifiers(classifiers, digits, 1, n_test=6, cache=tmp_path)
    uncached = difnb.compare_classifiers(classifiers, digits, 1, n_test=6, cache=False)
    pd.testing.assert_frame_equal(remote.rows, cached.rows)
    pd.testing.assert_frame_equal(remote.predictions, uncached.predictions)
