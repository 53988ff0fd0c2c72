"""Fast diffusion classifiers. Names load on first use: every papermill run imports this file, so it must not import torch."""

from importlib.metadata import version

import lazy_loader

__version__ = version("difnb")
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["authors", "paths", "published", "splits", "theory"],
    submod_attrs={
        "baselines.base": ["ZeroShotCLIP"],
        "baselines.cafo": ["CaFo"],
        "baselines.clip_adapter": ["CLIPAdapter"],
        "baselines.coop": ["CoOp", "CoCoOp", "MaPLe"],
        "baselines.gda": ["GDA"],
        "baselines.linear_probe": ["LinearProbe"],
        "baselines.tip_adapter": ["TipAdapter"],
        "classifiers.storage": ["load"],
        "classifiers.zero_shot": ["ZeroShot"],
        "data.images": ["read_images"],
        "data.loading": ["load_data"],
        "data.trees": ["Tree", "as_tree", "read_tree"],
        "evaluators.base": ["Exhaustive", "EvaluationContext", "ScoreAccumulator", "ScoreRequest", "Staged"],
        "evaluators.hierarchical": ["Hierarchical"],
        "evaluators.race": ["Race"],
        "hierarchy.clustering": ["tree_from_prompts", "tree_from_shots"],
        "hierarchy.classifier": ["LearnedPrompts"],
        "models.diffusion": ["load_model"],
        "models.encoders": ["load_encoder"],
        "selection.cascade": ["Cascade"],
        "selection.job": ["classify_folder"],
        "selection.search": ["choose"],
        "tif.classifier": ["TiF"],
        "utils.registry": ["register_classifier", "register_evaluator"],
        "theory.weights": ["register_weighting"],
        "classifiers.base": ["Classification", "Classifier"],
        "classifiers.diffusion": ["DiffusionClassifier"],
        "classifiers.diffusion_probe": ["DiffusionProbe"],
        "experiments.comparison": ["compare_classifiers"],
        "models.families": ["ModelFamily", "register_model_family"],
        "selection.ensemble": ["Ensemble"],
        "scoring.task": ["ScoringTask"],
    },
)
