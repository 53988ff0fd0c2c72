"""Class directories, CSV files and Hugging Face data sets."""

import pickle
import unicodedata

import datasets
import numpy as np
import pytest
from PIL import Image

from difnb.data.images import convert_to_pil, validate_images
from difnb.data.loading import load_data


@pytest.fixture
def write_images(tmp_path, write_image):
    """A function that writes an image at each relative path, and returns the root directory."""

    def write_relative_paths(*names):
        for name in names:
            write_image(tmp_path / name)
        return tmp_path

    return write_relative_paths


def list_examples(data, root):
    return [(path.relative_to(root).as_posix(), label) for path, label in zip(data.images, data.labels, strict=True)]


@pytest.mark.filterwarnings("error")
def test_hidden_and_system_files_are_ignored(write_images):
    ignored_files = [
        "cat/._a.png",
        "cat/.ipynb_checkpoints/a.png",
        "__MACOSX/cat/a.png",
        ".git/x.png",
        "cat/Thumbs.db",
        ".DS_Store",
    ]
    root = write_images("cat/a.png", "007/b.JPG", *ignored_files)
    data = load_data(root)
    assert list_examples(data, root) == [("007/b.JPG", "007"), ("cat/a.png", "cat")]
    assert data.classes == ["007", "cat"]
    assert data.tree is None


def test_warning_names_skipped_paths(write_images):
    root = write_images("cat/a.png")
    (root / "dog").mkdir()
    (root / "cat/b.psd").write_text("layers")
    with pytest.warns(UserWarning, match=r"b\.psd, dog"):
        assert load_data(root).images == [root / "cat/a.png"]


def test_loading_opens_no_image_and_lists_corrupt_files(write_images, monkeypatch):
    root = write_images("cat/a.png")
    (root / "cat/b.jpg").touch()
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        data = load_data(root)
    with pytest.raises(ValueError, match=r"b\.jpg"):
        validate_images(data.images)


@pytest.mark.parametrize(
    ("files", "tree"),
    [
        (["cat/persian/1.png", "cat/sphynx/1.png", "dog/1.png"], {"cat": ["persian", "sphynx"], "dog": ["dog"]}),
        (["a/b/c/1.png", "d/e/f/1.png"], {"a": {"b": ["c"]}, "d": {"e": ["f"]}}),
    ],
)
def test_nested_directories_define_tree(write_images, files, tree):
    assert load_data(write_images(*files)).tree == tree


@pytest.mark.parametrize("parent_directory", ["", "unzipped/"])
def test_train_and_test_directories_define_splits(write_images, parent_directory):
    files = ["Train/cat/1.png", "Train/dog/1.png", "test/dog/1.png", "valid/cat/1.png"]
    data = load_data(write_images(*[parent_directory + name for name in files]))
    assert data.train.labels == ["cat", "dog"]
    assert data.test.labels == ["dog"]
    assert data.val.labels == ["cat"]
    assert data.test.classes == pickle.loads(pickle.dumps(data)).train.classes == ["cat", "dog"]
    with pytest.raises(AttributeError, match="data.test.images"):
        _ = data.images


def test_train_directory_without_other_splits_is_class(write_images):
    assert load_data(write_images("bus/1.png", "train/1.png")).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["unlabelled.png", "cat/1.png"], "unlabelled.png"),
        (["cat/unlabelled.png", "cat/more/2.png", "dog/1.png"], "unlabelled.png"),
        (["train/cat/1.png", "test/unlabelled.png"], "unlabelled.png"),
        (["train/unlabelled.png", "test/unlabelled.png"], "unlabelled.png"),
        (["train/cat/1.png", "test/cat/1.png", "extra/cat/1.png"], "extra beside"),
        ([], "contains no images"),
    ],
)
def test_ambiguous_directory_is_rejected(write_images, files, message):
    with pytest.raises(ValueError, match=message):
        load_data(write_images(*files))


def test_symbolic_links_are_followed_and_cycles_rejected(write_images):
    root = write_images("elsewhere/1.png", "data/cat/1.png")
    (root / "data/dog").symlink_to(root / "elsewhere")
    assert load_data(root / "data").classes == ["cat", "dog"]
    (root / "data/cat/up").symlink_to(root / "data")
    with pytest.raises(ValueError, match="link to one of its parent directories"):
        load_data(root / "data")


def test_path_prefix_selects_directory_over_data_set(write_images, monkeypatch):
    monkeypatch.chdir(write_images("digits/seven/1.png"))
    assert load_data("./digits").classes == ["seven"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("digits", {}, "both a data set and a directory"),
        ("./digits", {"root": "."}, "root= does not apply"),
        ("labels.xlsx", {}, "not a readable .xlsx"),
        ("aircarft", {}, "one of the data sets aircraft"),
        ([1, 2], {}, "got list"),
    ],
)
def test_invalid_source_is_rejected(write_images, monkeypatch, source, options, message):
    monkeypatch.chdir(write_images("digits/seven/1.png", "labels.xlsx"))
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        load_data(source, **options)


ROWS = [("img/a.png", "007"), ("img/b c.png", "None"), ("img/ü.png", "NA"), ("img/d.png", "1.0"), ("img/e.png", "crème brûlée")]
CANONICAL_CSV = "path,label\n" + "".join(f"{path},{label}\n" for path, label in ROWS)
CSV_VARIANTS = {
    "canonical": CANONICAL_CSV,
    "bom": "\ufeff" + CANONICAL_CSV,
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "crlf": CANONICAL_CSV.replace("\n", "\r\n"),
    "cr": CANONICAL_CSV.replace("\n", "\r"),
    "blank rows": "\n" + CANONICAL_CSV.replace("\n", "\n,\n\n"),
    "spaces": CANONICAL_CSV.replace(",", " , "),
    "quotes": '"' + CANONICAL_CSV.replace(",", '","').replace("\n", '"\n"')[:-1],
    "empty columns": "," + CANONICAL_CSV.replace("\n", ",,\n,"),
    "column order and case": "Notes,LABEL,File Name\n" + "".join(f'"x,\ny",{label},{path}\n' for path, label in ROWS),
    "title": "Labels, as of May\n\n" + CANONICAL_CSV.replace(",", ";"),
    "NFD accents": unicodedata.normalize("NFD", CANONICAL_CSV),
    "no-break spaces": CANONICAL_CSV.replace("crème b", "crème\xa0b"),
    "backslashes": CANONICAL_CSV.replace("/", "\\"),
    "drive letters": CANONICAL_CSV.replace("img/", "C:\\Users\\kim\\shop\\img\\"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_loads_like_canonical_file(tmp_path, write_image, compute_scores, variant):
    pixels = [write_image(tmp_path / path) for path, _ in ROWS]
    (tmp_path / "labels.csv").write_bytes(CSV_VARIANTS[variant].encode())
    data = load_data(tmp_path / "labels.csv")
    assert list_examples(data, tmp_path) == ROWS
    assert np.array_equal(compute_scores(data.images), compute_scores(pixels))


def test_csv_loads_with_explicit_columns_root_and_split(write_images):
    root = write_images("img/a.png", "img/b.png")
    (root / "t.csv").write_text("scan,label,breed,Split\na.png,cat,sphynx,Train\nb.png,dog,sphynx,test\n")
    data = load_data(root / "t.csv", root=root / "img", image_column="scan", label_column="breed")
    assert list_examples(data.train, root) == [("img/a.png", "sphynx")]
    assert list_examples(data.test, root) == [("img/b.png", "sphynx")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png,cat\n", "no header"),
        (b"path,label\n", "no rows"),
        (b"path,label,class\na.png,cat,pet\n", "label_column="),
        (b"path,label\na.png,cr\xe8me\n", "CSV UTF-8"),
        (b"path,label\n\na.png,cat, black\n", "line 3 has more cells"),
        (b"path,label\na.png,\n", "line 2 needs a value"),
        (b'path,label,note\na.png,cat,"old\nb.png,dog,new\n', "stray quote"),
        (b'path,label\na.png,"cat\nb.png,dog"\n', "quote that is not closed"),
        (b"path,label\na.png,cat\na.png,dog\n", "another line labels it 'dog'"),
        (b"path,label\nx.png,cat\ny.png,dog\n", r"(?s)line 2.*x\.png.*line 3.*y\.png"),
        (b"path,label\nC:\\cat\\a.png,cat\nC:\\dog\\b.png,dog\n", "does not exist"),
    ],
)
def test_invalid_csv_error_names_cause(write_images, content, message):
    file = write_images("a.png", "b.png") / "t.csv"
    file.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_data(file)


def test_hugging_face_dataset_has_class_names_and_lazy_images(tmp_path, write_image, compute_scores):
    pixels = [write_image(tmp_path / f"{index}.png") for index in range(3)]
    features = datasets.Features(scan=datasets.Image(), kind=datasets.ClassLabel(names=["None", "007"]))
    images = [str(tmp_path / "0.png"), Image.fromarray(pixels[1]), {"bytes": b"corrupt", "path": None}]
    table = datasets.Dataset.from_dict({"scan": images, "kind": [1, 0, 0]}, features).with_format("numpy")
    data = load_data(table.select([1, 0]))
    assert data.labels == ["None", "007"]
    assert data.classes == ["None", "007"]
    assert np.array_equal(compute_scores(data.images), compute_scores(pixels[1::-1]))
    splits = load_data(datasets.DatasetDict(train=table.select([0]), test=table))
    assert np.array_equal(convert_to_pil(splits.train.images[0]), pixels[0])
    with pytest.raises(ValueError, match="image 2: not an image"):
        validate_images(splits.test.images)


def test_unlabelled_dataset_row_is_rejected():
    features = datasets.Features(image=datasets.Value("string"), label=datasets.ClassLabel(names=["cat"]))
    with pytest.raises(ValueError, match="have none: 1"):
        load_data(datasets.Dataset.from_dict({"image": ["a.png", "b.png"], "label": [0, -1]}, features))
