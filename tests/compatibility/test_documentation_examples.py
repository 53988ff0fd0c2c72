"""The Python examples in the README and the docs run, unless they need a download. A page's blocks share their variables."""

import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from compatibility_tasks import get_model
from PIL import Image
from test_released_examples import (
    prepare_aircraft,
    prepare_moved_model,
    prepare_photos_and_pets,
    prepare_tree_classes,
    prepare_two_classes,
    prepare_veri,
    write_images,
)

import difnb
from difnb.models.families import FAMILIES
from difnb.selection.ensemble import Ensemble
from difnb.theory.weights import WEIGHTINGS
from difnb.utils.registry import TYPES

ROOT = Path(__file__).parents[2]


def find_offline_blocks(path):
    blocks = re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if "# needs a download" not in block]


BLOCKS_BY_PAGE = {
    path.stem: blocks for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if (blocks := find_offline_blocks(path))
}

# Substitutions reduce sizes, replace hub models by the bundled ones, and fill in placeholder paths.
SUBSTITUTIONS = {
    r"(TiF\((?:model|difnb.load_model\(\"mini-sd\"\)))(?=\)|, seed)": r"\1, steps=1",
    r"steps=20": "steps=1",
    r"tree, seed=0\)": "tree, seed=0, epochs=1)",
    r"google/siglip-base-patch16-224|facebook/dinov2-small": "mini-clip",
    r"((?:choose|classify_folder)\([^)]*)\)": r'\1, encoder="mini-clip", model=False)',
    r"measure_agreement\(images\)": "measure_agreement(images[:1])",
    r"count=8": "count=1",
    r"/new/path": "moved-model",
}


def prepare_support_set():
    scope = prepare_two_classes()
    return scope | {"support_images": scope["images"], "more_labels": scope["new_labels"]}


def prepare_probe_page():
    scope = prepare_support_set()
    tif = difnb.TiF(get_model(), steps=1).fit([*scope["images"], *scope["more_images"]], scope["labels"] + scope["new_labels"])
    return scope | {"tif": tif}


def prepare_data_page():
    prepare_photos_and_pets()
    paths = [Path(f"scans/{label}/0.png") for label in ("coat", "sandal")]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 4096, (32, 32), np.uint16)).save(path)
    return {"paths": paths, "classifier": difnb.ZeroShotCLIP(None, ["coat", "sandal"]), "directory": prepare_veri()["folder"]}


def prepare_own_images_page():
    scope = prepare_support_set()
    labels = [label.replace("sandal", "pug") for label in scope["labels"]]
    paths = write_images([f"train/{label}/{index}.png" for index, label in enumerate(labels)])
    write_images(["images/0.png"], seed=1)
    return scope | {"labels": labels, "table": pd.DataFrame({"path": paths, "label": labels, "patient": range(len(paths))})}


def prepare_models_page():
    scope = runpy.run_path(str(ROOT / "tests/models/outside_family.py"), run_name=__name__)
    pipeline = scope["build_mixer_pipeline"]()
    return {"Mixer": scope["Mixer"], "pipeline": pipeline, "compute_error": scope["compute_mixer_error"], "tmp_path": Path.cwd()}


PREPARATIONS = {
    "README": dict,
    "baselines": prepare_support_set,
    "classifying": prepare_support_set,
    "comparing": dict,
    "data": prepare_data_page,
    "hierarchy": prepare_tree_classes,
    "models": prepare_models_page,
    "own-images": prepare_own_images_page,
    "probe": prepare_probe_page,
    "saving": prepare_moved_model,
    "tif": lambda: prepare_support_set() | prepare_aircraft(),
}
POSTCONDITIONS = {
    "README": lambda scope: len(difnb.load("digit-reader").classes_) == 10,
    "baselines": lambda scope: scope["clip"].name == "mini-clip",
    "classifying": lambda scope: scope["zero_shot"].classify(scope["images"][:1], scope["SingleTimestep"]()).calls == [2],
    "comparing": lambda scope: set(scope["comparison"].rows.method) == set(scope["classifiers"]),
    "data": lambda scope: scope["data"].classes == ["coat", "sandal"],
    "hierarchy": lambda scope: scope["learned"].classes_.tolist() == scope["classes"],
    "models": lambda scope: type(difnb.load_model(scope["pipeline"]).family) is scope["MixerFamily"],
    "own-images": lambda scope: isinstance(scope["choice"].classifier, Ensemble) and "bag" in scope["classifier"].classes_,
    "probe": lambda scope: scope["probe"].classes_.tolist() == ["bag", "coat", "sandal"],
    "saving": lambda scope: TYPES["NearestMean"] is scope["NearestMean"],
    "tif": lambda scope: Path("coat.safetensors").is_file() and scope["tif"].steps == 200,
}


@pytest.mark.filterwarnings("ignore:Incomplete copy")
@pytest.mark.parametrize("page", sorted(BLOCKS_BY_PAGE))
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for registry in (FAMILIES, TYPES, WEIGHTINGS):  # other tests register the same example names
        entries = {name: entry for name, entry in registry._registered.items() if entry.__module__.startswith("difnb.")}
        monkeypatch.setattr(registry, "_registered", entries)
    scope = {"__name__": __name__, "difnb": difnb, "model": get_model()} | PREPARATIONS[page]()
    source = "\n".join(BLOCKS_BY_PAGE[page])
    for pattern, replacement in SUBSTITUTIONS.items():
        source = re.sub(pattern, replacement, source)
    exec(compile(source, page, "exec"), scope)
    assert POSTCONDITIONS[page](scope)
