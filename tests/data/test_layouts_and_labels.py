"""Directory layouts, label spellings and table formats in `load_data` and `read_tree`."""

import json
import subprocess
import sys
from unicodedata import normalize

import datasets
import openpyxl
import pytest

import difnb


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def write_label_table(directory, rows):
    create_files(directory, *(f"{index}.png" for index in range(len(rows))))
    header = "path,label,split" if "," in rows[0] else "path,label"
    (directory / "labels.csv").write_text("\n".join([header, *(f"{index}.png,{row}" for index, row in enumerate(rows))]), "utf-8")
    return directory / "labels.csv"


def write_workbook(file, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        worksheet = workbook.create_sheet(name)
        for row in rows:
            worksheet.append(row)
    workbook.save(file)
    return workbook


@pytest.mark.parametrize(
    ("pattern", "directories", "layout", "expected_splits"),
    [
        ("{split}/{label}", ["seg_train", "seg_test"], "split/class", ["train", "test"]),
        ("{split}/{split}/{label}", ["training_set", "test_set"], "split/class", ["train", "test"]),
        ("unzipped/{split}/{label}", ["train", "dev"], "split/class", ["train", "dev"]),
        ("{split}/{label}", ["train_a", "train_b"], "split/class", ["train_a", "train_b"]),
        ("{label}/{split}", ["train", "test"], "class/split", ["train", "test"]),
    ],
)
def test_repeated_directory_names_need_a_layout(tmp_path, pattern, directories, layout, expected_splits):
    paths = {(split, label): pattern.format(split=split, label=label) + "/1.png" for split in directories for label in "ab"}
    create_files(tmp_path, *paths.values())
    with pytest.raises(ValueError, match=f'layout="{layout}"'):
        difnb.load_data(tmp_path)
    data = difnb.load_data(tmp_path, layout=layout)
    assert data.classes == ["a", "b"]
    for directory, split in zip(directories, expected_splits, strict=True):
        assert data[split].images == [tmp_path / paths[directory, label] for label in "ab"]
        assert data[split].labels == ["a", "b"]


def test_class_layout_names_classes_by_path(tmp_path):
    data = difnb.load_data(create_files(tmp_path, "cat/black/1.png", "dog/black/1.png"), layout="class")
    assert data.tree == {"cat": ["cat/black"], "dog": ["dog/black"]}


def test_split_directory_nested_in_itself_is_one_split(tmp_path):
    create_files(tmp_path, "train/train/a/1.png", "train/train/b/1.png", "test/test/a/1.png")
    data = difnb.load_data(tmp_path)
    assert data.classes == ["a", "b"]
    assert data.tree is None
    assert data.test.labels == ["a"]


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "Cat"],
        ["sea lion", "sea_lion"],
        ["t-shirt", "tshirt"],
        ["1", "1.0"],
        ["cat", "#N/A"],
        ["cat", "nan"],
        ["a", "#REF!"],
    ],
)
def test_spelling_variants_and_missing_value_markers_need_exact_labels(tmp_path, labels):
    table = write_label_table(tmp_path, labels)
    dataset = datasets.Dataset.from_dict({"image": ["0.png", "1.png"], "label": labels})
    for source in [table, dataset]:
        with pytest.raises(ValueError, match="exact_labels=True") as error:
            difnb.load_data(source)
        assert repr(labels[1]) in str(error.value)
        assert difnb.load_data(source, exact_labels=True).labels == labels


def test_distinct_labels_are_accepted(tmp_path):
    labels = ["A", "A+", "A-", "1-11", "11-1", "1", "-1", "007", "7", "NA", "None", "C#", "#1"]
    assert difnb.load_data(write_label_table(tmp_path, labels)).labels == labels


def test_unicode_forms_of_a_directory_name_are_one_class(tmp_path):
    data = difnb.load_data(create_files(tmp_path, "train/café/1.png", normalize("NFD", "test/café/1.png")))
    assert data.classes == data.train.labels == data.test.labels == ["café"]


@pytest.mark.parametrize(("test_class", "message"), [("Cat", "'Cat' and 'cat'"), ("cats", "shares no class")])
def test_split_directories_must_agree_on_classes(tmp_path, test_class, message):
    create_files(tmp_path, "train/cat/1.png", f"test/{test_class}/1.png")
    with pytest.raises(ValueError, match=message):
        difnb.load_data(tmp_path)
    assert difnb.load_data(tmp_path, exact_labels=True).test.labels == [test_class]


@pytest.mark.parametrize("split", ["trian", "tset", "tr", "#N/A"])
def test_mistyped_split_needs_exact_labels(tmp_path, split):
    table = write_label_table(tmp_path, ["a,train", f"a,{split}"])
    with pytest.raises(ValueError, match=f"'{split}'.*exact_labels=True"):
        difnb.load_data(table)
    assert list(difnb.load_data(table, exact_labels=True).parts) == ["train", split]


def test_established_split_names_are_accepted(tmp_path):
    table = write_label_table(tmp_path, ["a,Train", "a,TRAIN", "a,dev", "a,test_hard"])
    assert list(difnb.load_data(table).parts) == ["train", "dev", "test_hard"]


@pytest.mark.parametrize(
    ("encoding", "prefix", "is_declared"),
    [("utf-16-le", "\ufeff", True), ("utf-16-be", "\ufeff", True), ("utf-16-le", "", False), ("cp1252", "", False)],
)
def test_table_encoding_is_detected_or_required(tmp_path, encoding, prefix, is_declared):
    file = create_files(tmp_path, "a.png") / "table.txt"
    file.write_text(f"{prefix}path\tlabel\r\na.png\tcrème\r\n", encoding)
    options = {} if is_declared else {"encoding": encoding}
    assert difnb.load_data(file, **options).labels == difnb.read_tree(file, **options).leaves == ["crème"]
    if not is_declared:
        for read_file in [difnb.load_data, difnb.read_tree]:
            with pytest.raises(ValueError, match="encoding="):
                read_file(file)


def test_workbook_labels_are_the_displayed_text(tmp_path):
    create_files(tmp_path, "a.png", "b.png", "c.png")
    rows = [["Stock"], [], ["File", "Label"], ["a.png", "NA"], ["b.png", 7], ["c.png", 12.0]]
    file = tmp_path / "labels.xlsx"
    workbook = write_workbook(file, notes=[["by", "me"]], stock=rows)
    workbook["stock"]["B5"].number_format = "000"
    workbook.save(file)
    assert difnb.load_data(file).labels == ["NA", "007", "12"]


def test_workbook_tree_expands_merged_cells_and_requires_sheet(tmp_path):
    rows = [["group", "name"], ["shoes", "boot"], [None, "sandal"]]
    file = tmp_path / "tree.xlsx"
    workbook = write_workbook(file, old=rows[:2], new=rows)
    workbook["new"].merge_cells("A2:A3")
    workbook.save(file)
    with pytest.raises(ValueError, match="sheet="):
        difnb.as_tree(file)
    assert difnb.read_tree(file, sheet="new") == difnb.as_tree({"shoes": ["boot", "sandal"]})


def write_metadata(directory, labels, key="label"):
    create_files(directory, *labels)
    lines = [json.dumps({"file_name": name, key: label}) for name, label in labels.items()]
    (directory / "metadata.jsonl").write_text("\n".join(lines))


def test_metadata_file_labels_its_directory(tmp_path):
    write_metadata(tmp_path / "train", {"images/1.png": "cat", "images/2.png": 3})
    write_metadata(tmp_path / "test", {"1.png": "cat"})
    for source in [tmp_path / "train/metadata.jsonl", tmp_path / "train"]:
        assert difnb.load_data(source).labels == ["cat", "3"]
    data = difnb.load_data(tmp_path)
    assert data.train.labels == ["cat", "3"]
    assert data.test.images == [tmp_path / "test/1.png"]


@pytest.mark.parametrize("label", [None, ["cat", "dog"]])
def test_metadata_row_needs_one_label(tmp_path, label):
    write_metadata(tmp_path, {"1.png": "cat", "2.png": label})
    with pytest.raises(ValueError, match="line 2 needs a value"):
        difnb.load_data(tmp_path)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_metadata_labels_must_match_class_directories(tmp_path):
    write_metadata(tmp_path, {"a/1.png": "x", "b/1.png": "y"}, key="caption")
    assert difnb.load_data(tmp_path).labels == ["a", "b"]
    write_metadata(tmp_path, {"a/1.png": "x", "b/1.png": "y"})
    with pytest.raises(ValueError, match="not its directory's name"):
        difnb.load_data(tmp_path)
    assert difnb.load_data(tmp_path, layout="class").labels == ["a", "b"]


def test_documented_names_and_data_loading_import_neither_torch_nor_datasets():
    code = (
        "import sys, difnb; difnb.splits.few_shot, difnb.paths.ASSETS, difnb.authors.authors_split, difnb.Tree;"
        "difnb.load_data('fashion-mnist'); print({'torch', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_published_submodule_resolves_lazily():
    assert "published" in dir(difnb)
    assert callable(difnb.__getattr__("published").published)
