"""The profiles' experiments, and the classifiers of each recipe."""

from dataclasses import replace

import pytest

from difnb.data.dataset import Data
from difnb.data.manifests import read_manifest
from difnb.evaluators.base import Exhaustive
from difnb.experiments.methods import PROMPT_METHODS, build_classifier
from difnb.experiments.pipeline import adapt_to_device
from difnb.experiments.profiles import list_experiments, select_artifacts
from difnb.experiments.runner import CLASS_PRIOR_NOTE, Runner
from difnb.experiments.specs import DIFFUSION_CLASSIFIER, DIFNB_RECIPE, PAPER_RECIPE, PROMPTS
from difnb.selection.estimates import estimate_calls_per_image, estimate_fit_calls
from difnb.tif.classifier import TiF


def list_table_experiments(profile, only="", **overrides):
    return list_experiments(select_artifacts("tables", profile, only, **overrides), 1)


def select_methods(experiments, *methods):
    return [experiment for experiment in experiments if experiment.method_spec.method in methods]


def build_empty_data(dataset):
    manifest = read_manifest(dataset)
    return Data([], [], manifest.classes, manifest.tree, manifest)


def build_from_manifest(experiment, model):
    return build_classifier(experiment, dict.fromkeys(experiment.models, model), build_empty_data(experiment.train_dataset))


@pytest.fixture(scope="module")
def paper_experiments():
    return list_experiments(select_artifacts("tables", "paper", shots="1, 8, 16") | select_artifacts("figures", "paper"), 1)


def test_public_profile_uses_real_data_and_default_settings():
    experiments = list_table_experiments("public", "public-photographs")
    tasks = [experiment.task for experiment in experiments]
    assert {(task.dataset, task.ways, task.n_test) for task in tasks} == {(name, None, 1000) for name in ("pets", "cub", "cars")}
    assert {task.shots for task in tasks} == {0, 1, 4, 16}
    assert not any(experiment.is_published for experiment in experiments)


def test_cpu_skips_prompt_tuning(capsys):
    experiments = adapt_to_device(list_table_experiments("public"), "cpu")
    assert "CoOp, Co-CoOp, MaPLe, CaFo" in capsys.readouterr().out
    assert not select_methods(experiments, "CoOp", "Co-CoOp", "MaPLe", "CaFo")


def test_cpu_trains_adapters_on_one_view():
    specs = [experiment.method_spec for experiment in adapt_to_device(list_table_experiments("public"), "cpu")]
    one_view_specs = [spec for spec in specs if spec.settings.get("views") == 1]
    assert {spec.method for spec in one_view_specs} == {"Tip-Adapter", "Tip-Adapter-F", "CLIP-Adapter"}
    assert all("one view" in spec.note for spec in one_view_specs)


def test_gpu_runs_every_experiment_unchanged():
    experiments = list_table_experiments("public")
    assert adapt_to_device(experiments, "cuda") == experiments


def test_public_cafo_generates_with_stable_diffusion():
    generators = {experiment.models["model"] for experiment in select_methods(list_table_experiments("public"), "CaFo")}
    assert generators == {"stable-diffusion-v1-5/stable-diffusion-v1-5"}


def test_public_tif_has_published_and_default_recipe(ddpm):
    paper_experiment, default_experiment = select_methods(list_table_experiments("public"), "TiF")
    expected = {"optimiser": "published", "learning_rate": 1e-4, "rank": 16, "steps": 1000, "prior": 100, "weights": "released"}
    expected |= {"text_learning_rate": None, "evaluator": Exhaustive(40)}
    assert expected.items() <= build_from_manifest(paper_experiment, ddpm).get_params().items()
    assert build_from_manifest(default_experiment, ddpm).get_params() == TiF(ddpm, seed=1, evaluator=Exhaustive(40)).get_params()


@pytest.mark.parametrize(
    "dataset, template, rank, steps",
    [("isic", "a photo of the number hta {}.", 8, 500), ("duke", "a photo of hta.", 16, 400)],
)
def test_paper_recipe_on_mini_sd_keeps_published_tif_settings(model, dataset, template, rank, steps):
    experiments = list_table_experiments("full", "tif-table-1, tif-table-2", shots=4, datasets=dataset, recipes="paper")
    (experiment,) = select_methods(experiments, "TiF")
    expected = {"template": template, "rank": rank, "steps": steps, "optimiser": "published", "prior": 100, "weights": "released"}
    expected["text_learning_rate"] = 5e-5
    assert expected.items() <= build_from_manifest(experiment, model).get_params().items()


@pytest.mark.parametrize(
    "recipe, expected",
    [
        ("paper", {"denoising": 0, "outputs": False, "held_out": 0, "rivals": None, "context": 16, "optimiser": "published"}),
        ("difnb", {"denoising": 1, "outputs": True}),
    ],
)
def test_recipe_selects_loss_of_learned_prompts(model, recipe, expected):
    (experiment,) = select_methods(list_table_experiments("quick", "hp-table-1", recipes=recipe), PROMPTS)
    assert expected.items() <= build_from_manifest(experiment, model).get_params().items()


def test_paper_recipe_never_uses_class_prior(model):
    for experiment in list_table_experiments("full", "tif-*, hp-*", shots=1, recipes="paper") + list_table_experiments("verify"):
        if experiment.method_spec.recipe:
            data = build_empty_data(experiment.train_dataset)
            evaluator = build_classifier(experiment, {"model": model}, replace(data, tree=data.tree or data.classes)).evaluator
            assert evaluator is not None
            assert not getattr(evaluator, "uses_class_prior", False)


@pytest.mark.parametrize("ways, expected", [(6, ""), (7, CLASS_PRIOR_NOTE)])
def test_default_recipe_notes_class_prior(ways, expected):
    (experiment,) = select_methods(list_table_experiments("full", "summary", datasets="isic", shots=1, ways=ways), "TiF")
    assert Runner().describe_experiment(experiment)["note"] == expected


def test_other_models_keep_published_learning_rate_and_epochs():
    (experiment,) = select_methods(list_table_experiments("quick", "hp-table-1", model="other/model", recipes="paper"), PROMPTS)
    assert {"learning_rate": 1e-3, "epochs": 30}.items() <= experiment.method_spec.settings.items()
    assert experiment.method_spec.note == ""


@pytest.mark.parametrize("profile, expected", [("paper", {PAPER_RECIPE}), ("full", {PAPER_RECIPE, DIFNB_RECIPE})])
def test_profile_selects_recipes(profile, expected):
    experiments = select_methods(list_table_experiments(profile), "TiF", PROMPTS)
    assert {experiment.method_spec.recipe for experiment in experiments} == expected


def test_paper_profile_uses_l1_loss_only_where_published(model, paper_experiments):
    for experiment in select_methods(paper_experiments, "TiF", *PROMPT_METHODS):
        is_l1 = experiment.method_spec.method == DIFFUSION_CLASSIFIER and experiment.train_dataset in ("pets", "cifar10")
        assert build_from_manifest(experiment, model).evaluator.loss == ("l1" if is_l1 else "l2")


def test_paper_profile_sets_tif_depth_by_shot_count(model, paper_experiments):
    for experiment in select_methods(paper_experiments, "TiF"):
        tif = build_from_manifest(experiment, model)
        if not tif.shared:
            assert tif.build_config(2).depth == {8: 2, 16: None}.get(experiment.task.shots, 1)
            assert "hta" in tif.template


@pytest.mark.parametrize(
    "profile, expected",
    [("full", ["mini-clip"]), ("paper", ["openai/clip-vit-base-patch16", "laion/CLIP-ViT-H-14-laion2B-s32B-b79K"])],
)
def test_encoder_with_two_roles_is_measured_once(profile, expected):
    experiments = select_methods(list_table_experiments(profile, "tif-table-1", datasets="aircraft"), "CLIP")
    assert [experiment.task.model for experiment in experiments] == expected


def test_custom_dataset_resets_profile_class_and_shot_counts():
    tasks = [experiment.task for experiment in list_table_experiments("quick", dataset="./images")]
    assert {(task.dataset, task.ways) for task in tasks} == {("./images", None)}
    assert {task.shots for task in tasks} == {0, 1, 4}


def test_verify_profile_takes_about_15_minutes_at_published_speed(model):
    data = build_empty_data("pets")
    call_count = 0
    for experiment in list_table_experiments("verify"):
        task = experiment.task
        classes = data.classes[::6][: task.ways]  # classes from every branch of the tree cost the most
        classifier = build_classifier(experiment, {"model": model}, data.only(classes))
        call_count += task.n_test * estimate_calls_per_image(classifier, classes)
        if task.shots:
            call_count += estimate_fit_calls(classifier, classes, task.shots * task.ways)
    assert 12 < call_count * 0.0085 / 60 < 18
