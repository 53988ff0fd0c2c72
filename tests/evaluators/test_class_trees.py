"""Reading, clustering and limiting the trees that `Hierarchical` descends."""

import copy
import csv
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import difnb
from difnb.data.trees import TreeIndex
from difnb.hierarchy.clustering import cluster_classes
from difnb.utils.validation import MAX_TREE_DEPTH

PETS = {"cat": {"short hair": ["007", "None"], "sphynx": None}, "dog": {"short hair": ["F/A-18", "dog"]}}
ROWS = ["cat,short hair,007", "cat,short hair,None", "cat,sphynx,", "dog,short hair,F/A-18", "dog,short hair,dog"]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(["kind,coat,class", *ROWS]),
        "\n".join(["```csv", "kind,coat,class", *ROWS, "```"]),
        "\ufeff" + "\r\n".join(["kind,coat,class", *ROWS, ",,", ""]),
        "\n".join(["My pets,,", "", "kind,coat,class", *ROWS]).replace(",", ";"),
        "\n".join(["kind,coat,class,,", *ROWS, ROWS[0]]).replace(",", " , "),
        "\n".join(["kind,coat,class", *ROWS]).replace(",", "\t").replace("short hair", "short\xa0hair", 1),
    ],
)
def test_csv_dialects_give_same_tree(tmp_path, text):
    (tmp_path / "tree.csv").write_bytes(text.encode())
    assert difnb.as_tree(tmp_path / "tree.csv") == difnb.as_tree(PETS)


@pytest.mark.parametrize(
    "text, message",
    [
        ("kind,class\ncat,a\n,b\n", "Line 3 .* needs a value under 'kind'"),
        ("kind,class\ncat,a,b\n", "none beyond the header"),
        ("kind,class\ncat,a\ndog,a\n", "'a' has more than one parent: cat, dog"),
        ("kind,class\n", "empty"),
        ("cat\ndog\n", "no header"),
        ("cat,a\ncat,b\n", "not a header"),
        ("Exported,May\n\nkind,class\ncat,a\n", "Either line 1 or line 3"),
        ("kind,class\ncat,a\nCat,b\n", "groups 'cat' and 'Cat'"),
        ("kind,class\ncat,\ndog,\n", "no value under 'class'"),
        ("kind,class,note\ncat,a,ok\ndog,b,ok\n", "columns="),
        ("kind,class\ncat,#N/A\n", "error value"),
    ],
)
def test_ambiguous_csv_raises_value_error(tmp_path, text, message):
    (tmp_path / "tree.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        difnb.as_tree(tmp_path / "tree.csv")


def test_cub_taxonomy_matches_its_csv(reference_data):
    path = reference_data / "cub" / "taxonomy.csv"
    tree = difnb.read_tree(path, columns=["order", "family", "class_name"])
    with path.open() as lines:
        assert set(tree.iterate_paths()) == {(row["order"], row["family"], row["class_name"]) for row in csv.DictReader(lines)}


def test_html_representation_escapes_names():
    assert "<script>" not in difnb.as_tree({"<script>": ["<script>", "b"]})._repr_html_()


def test_string_leaves_match_integer_classes():
    assert TreeIndex(difnb.as_tree({"a": ["7"], "b": ["8", "9"]}), [9, 8, 7]).leaf_indices[3:] == [[2], [1, 0]]
    assert TreeIndex(difnb.as_tree({"a": ["7"], "b": [7]}), [7, "7"]).leaf_indices[2:] == [[1], [0]]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(2, 60), st.integers(2, 6))
def test_clustering_respects_width(class_count, width):
    vectors = np.random.default_rng(class_count).exponential(size=(class_count, 2)).round(1) ** 3
    tree = cluster_classes(list(range(class_count)), vectors, width)
    tree_index = TreeIndex(tree, range(class_count))
    assert max(map(len, [tree_index.top_indices, *tree_index.children])) <= width
    assert tree.levels(1).leaves == tree.leaves


@pytest.mark.parametrize("title", ["Pets, by kind;;", "Pets, by kind", "Pets, by kind, 2027\n", "sep=;"])
def test_title_does_not_determine_delimiter(tmp_path, title):
    (tmp_path / "tree.csv").write_text(title + "\n" + "\n".join(["kind,coat,class", *ROWS]).replace(",", ";"))
    assert difnb.as_tree(tmp_path / "tree.csv") == difnb.as_tree(PETS)


def build_nested_branches(depth):
    branch = ["a", "b"]
    for level in range(depth - 1):
        branch = {f"level {level}": branch}
    return branch


def test_tree_at_the_depth_limit_can_be_copied_saved_and_descended(model, garments, tmp_path):
    tree = difnb.as_tree(build_nested_branches(MAX_TREE_DEPTH))
    assert tree.depth == MAX_TREE_DEPTH
    assert copy.deepcopy(tree) == pickle.loads(pickle.dumps(tree)) == tree
    classifier = difnb.ZeroShot(model, ["a", "b"], evaluator=difnb.Exhaustive(1))
    classifier.set_params(tree=tree).save(tmp_path)
    loaded_classifier = difnb.load(tmp_path, model)
    assert loaded_classifier.tree == tree
    assert loaded_classifier.classify(garments[0][:1]).calls.tolist() == [2]


def test_trees_beyond_limits_raise_value_error(tmp_path):
    cycle = {}
    cycle["self"] = cycle
    node = difnb.Tree("leaf")
    for _ in range(2000):
        node = difnb.Tree(None, (node,))
    (tmp_path / "tree.csv").write_text("\n".join(",".join(f"{name}{level}" for level in range(1000)) for name in "ab"))
    for source in [build_nested_branches(MAX_TREE_DEPTH + 1), build_nested_branches(2000), cycle, node, tmp_path / "tree.csv"]:
        with pytest.raises(ValueError, match=f"must be <= {MAX_TREE_DEPTH} levels"):
            difnb.as_tree(source)
    with pytest.raises(ValueError, match="number of classes must be <= 50,000"):
        difnb.as_tree(list(range(50_001)))


def test_clustering_many_classes_recovers_separated_groups():
    groups = np.arange(600) % 3
    tree = cluster_classes(list(range(600)), np.eye(3)[groups] + np.random.default_rng(0).normal(0, 0.01, (600, 3)), width=3)
    assert sorted(sorted(child.leaves) for child in tree.children) == [list(range(start, 600, 3)) for start in range(3)]


def test_clustering_equal_vectors_stays_within_the_depth_limit():
    assert sorted(cluster_classes(list(range(150)), np.eye(150), width=2).leaves) == list(range(150))
