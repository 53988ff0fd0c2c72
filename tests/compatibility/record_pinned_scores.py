"""Defines the pinned cases, and records their results in pinned_scores.json.

    python tests/compatibility/record_pinned_scores.py CASE [CASE ...]

Record a case again only after an intended change of its results. Without arguments, every case is recorded.
"""

import json
import sys
from functools import partial
from pathlib import Path

from compatibility_tasks import build_tree, get_classes, get_encoder, get_model, get_wardrobe, round_values, select_images

import difnb

PINNED_SCORES_PATH = Path(__file__).with_name("pinned_scores.json")
CLASS_COUNT = 4


def build_tif(**parameters):
    defaults = {"steps": 3, "draws": 2, "evaluator": difnb.Exhaustive(4), "seed": 1, "checkpoint": False}
    return difnb.TiF(get_model(), **defaults | parameters)


def build_learned_prompts(has_tree=False, **parameters):
    tree = build_tree(get_classes(CLASS_COUNT)) if has_tree else None
    defaults = {"epochs": 1, "held_out": 0, "evaluator": difnb.Exhaustive(4), "seed": 1, "checkpoint": False}
    return difnb.LearnedPrompts(get_model(), tree, **defaults | parameters)


def build_zero_shot(class_count=CLASS_COUNT):
    return difnb.ZeroShot(get_model(), get_classes(class_count), evaluator=difnb.Exhaustive(4), seed=1)


def build_trained_baseline(name, **parameters):
    defaults = {"epochs": 3, "seed": 1, "checkpoint": False}
    return getattr(difnb, name)(get_encoder(), **defaults | parameters)


def summarize_result(classifier, result):
    return {
        "classes": classifier.classes_.tolist(),
        "scores": round_values(result.scores),
        "draws": result.draws.tolist(),
        "calls": result.calls.tolist(),
    }


def fit_and_classify(build_classifier, shots=(2, 2, 2, 2)):
    """Fit on `shots[i]` images of class i, and classify one test image of each class."""
    classes = get_classes(CLASS_COUNT)
    classifier = build_classifier().fit(*select_images("train", classes, shots))
    images, _ = select_images("test", classes, [1] * CLASS_COUNT)
    return summarize_result(classifier, classifier.classify(images))


def classify_zero_shot(build_evaluator, class_count):
    """Classify two test images with written prompts. `build_evaluator` takes the tree of the classes."""
    classes = get_classes(class_count)
    images, _ = select_images("test", classes[:2], [1, 1])
    classifier = build_zero_shot(class_count)
    evaluator = build_evaluator(get_wardrobe().only(classes).tree)
    return summarize_result(classifier, classifier.classify(images, evaluator=evaluator))


CLASSIFIER_BUILDERS = {
    "ZeroShot": build_zero_shot,
    "TiF": build_tif,
    "TiF-published": partial(
        build_tif, optimiser="published", weights="released", learning_rate=5e-3, prior=2, jitter=True, text_learning_rate=5e-3
    ),
    "TiF-shared": partial(build_tif, shared=True, template="a photo of a {}."),
    "LearnedPrompts": build_learned_prompts,
    "LearnedPrompts-published-tree": partial(
        build_learned_prompts, has_tree=True, optimiser="published", epochs=2, denoising=0.5, shots_per_step=4, rivals=1
    ),
    "Cascade": lambda: difnb.Cascade(difnb.LinearProbe(get_encoder()), build_zero_shot(), keep=3, sure=1),
    "ZeroShotCLIP": lambda: difnb.ZeroShotCLIP(get_encoder(), get_classes(CLASS_COUNT)),
    "LinearProbe": lambda: difnb.LinearProbe(get_encoder()),
    "GDA": lambda: difnb.GDA(get_encoder()),
    "TipAdapter": partial(build_trained_baseline, "TipAdapter", epochs=0),
    "TipAdapter-F": partial(build_trained_baseline, "TipAdapter"),
    "CLIPAdapter": partial(build_trained_baseline, "CLIPAdapter", epochs=10),
    "CoOp": partial(build_trained_baseline, "CoOp"),
    "CoCoOp": partial(build_trained_baseline, "CoCoOp"),
    "MaPLe": partial(build_trained_baseline, "MaPLe"),
    "CaFo": lambda: build_trained_baseline("CaFo", dino=get_encoder(), generated=0),
    # Augmentations are seeded by an image's pixels, and a generated image's pixels depend on the CPU: hence views=1.
    "CaFo-generated": lambda: build_trained_baseline("CaFo", dino=get_encoder(), generator=get_model(), generated=1, views=1),
}
CLASSIFIER_CASES = {name: partial(fit_and_classify, build) for name, build in CLASSIFIER_BUILDERS.items()} | {
    f"{name}-unequal-shots": partial(fit_and_classify, CLASSIFIER_BUILDERS[name], shots=(1, 2, 2, 4))
    for name in ("TiF", "LinearProbe", "GDA", "TipAdapter")
}
EVALUATOR_BUILDERS = {
    "Exhaustive-l2": lambda tree: difnb.Exhaustive(3, loss="l2"),
    "Exhaustive-l1": lambda tree: difnb.Exhaustive(3, loss="l1"),
    "Staged": lambda tree: difnb.Staged([3, 1], [2, 6]),
    "Hierarchical-greedy": lambda tree: difnb.Hierarchical(tree, difnb.Exhaustive(4), beam=1),
    "Hierarchical-beam": lambda tree: difnb.Hierarchical(tree, difnb.Staged([3, 1], [2, 4]), beam=3, doubt=3),
}
EVALUATOR_CASES = {name: partial(classify_zero_shot, build, 10) for name, build in EVALUATOR_BUILDERS.items()}
RACE_CASES = {f"Race-{count}-classes": partial(classify_zero_shot, lambda tree: difnb.Race(z=2.5), count) for count in (5, 48)}
CASES = CLASSIFIER_CASES | EVALUATOR_CASES | RACE_CASES


def record_cases(names):
    """Run the cases in `names`, and write all results with one case per line."""
    results = json.loads(PINNED_SCORES_PATH.read_text()) if PINNED_SCORES_PATH.exists() else {}
    results |= {name: CASES[name]() for name in names}
    lines = [f"{json.dumps(name)}: {json.dumps(results[name])}" for name in CASES]
    PINNED_SCORES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_cases(sys.argv[1:] or CASES)
