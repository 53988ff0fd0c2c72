import pytest

import difnb


@pytest.fixture(scope="session")
def compute_scores(model):
    """A function from images to their errors for two prompts. The noise is seeded by the pixels, so the scores identify them."""
    classifier = difnb.ZeroShot(model, classes=["sandal", "coat"], evaluator=difnb.Exhaustive(steps=1))
    return lambda images: classifier.classify(images).scores
