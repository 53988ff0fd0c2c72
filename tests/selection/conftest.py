import pytest
from sklearn.datasets import load_sample_images

from difnb.data.images import convert_to_pil, resize_and_crop


@pytest.fixture
def photo_directory(tmp_path):
    """Crops of two photographs: three of each class in `train`, and one in `new`. The labels contain formula and HTML syntax."""
    for name, photograph in zip(["=1+1", "<b>é"], load_sample_images().images, strict=True):
        for index in range(4):
            path = tmp_path / ("train" if index else "new") / name / f"@{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            convert_to_pil(resize_and_crop(photograph[:, 40 * index : 40 * index + 400], 96)).save(path)
    return tmp_path
