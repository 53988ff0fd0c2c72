"""The selection of default models, and the fallbacks if one is unavailable."""

from unittest.mock import Mock

import pytest
import torch
from sklearn.datasets import load_sample_images

import difnb
from difnb.selection import default_models
from difnb.selection import ensemble as ensemble_module
from difnb.selection.default_models import DINOV2, SIGLIP, are_photographs, load_models

PHOTOGRAPHS = load_sample_images().images


@pytest.fixture
def mock_hub(clip, monkeypatch):
    """A mock of the hub. It maps a name to an encoder or an exception, and starts with both default encoders unreachable."""
    results = {SIGLIP: OSError("offline"), DINOV2: OSError("offline"), "mini-clip": clip}

    def load_encoder(source, device):
        default_models.print_status(f"loading {source}")
        if isinstance(results[source], Exception):
            raise results[source]
        return results[source]

    monkeypatch.setattr(default_models, "load_encoder", load_encoder)
    monkeypatch.setattr(default_models, "try_to_load_from_cache", lambda name, file: None)
    return results


def test_downloads_are_printed_before_loading(mock_hub, clip, capsys):
    mock_hub.update({SIGLIP: clip, DINOV2: clip})
    load_models(None, False, "cpu", PHOTOGRAPHS, True)
    assert capsys.readouterr().err.startswith(f"Downloading from the Hugging Face hub: {SIGLIP} (813 MB), {DINOV2} (88 MB).")


@pytest.mark.parametrize(("error", "reason"), [(OSError(), "could not be downloaded"), (MemoryError(), "does not fit in memory")])
def test_unavailable_default_encoder_is_omitted_with_a_note(mock_hub, clip, error, reason):
    mock_hub.update({SIGLIP: error, DINOV2: clip})
    models = load_models(None, False, "cpu", PHOTOGRAPHS, True)
    assert models.encoders == [clip]
    assert models.notes == [f"Continuing without {SIGLIP}: it {reason}."]


@pytest.mark.parametrize("images", [PHOTOGRAPHS, []], ids=["photographs", "names"])
def test_bundled_models_are_not_a_fallback_for_photographs_or_names(mock_hub, images):
    with pytest.raises(OSError, match="No suitable model"):
        load_models(None, None, "cpu", images, True)


@pytest.mark.parametrize("can_hold_out", [True, False])
def test_offline_small_images_use_bundled_models(mock_hub, three_class_data, can_hold_out):
    models = load_models(None, None, "cpu", three_class_data.images, can_hold_out)
    assert [encoder.name for encoder in models.encoders] == ["mini-clip"]
    assert models.diffusion_model.name == "mini-sd"


def test_unavailable_named_encoder_is_an_error(mock_hub):
    with pytest.raises(OSError, match="offline"):
        load_models(["mini-clip", SIGLIP], False, "cpu", PHOTOGRAPHS, True)


def test_encoder_that_runs_out_of_memory_is_omitted(clip, three_class_data):
    failing_encoder = clip.with_framing("pad")
    failing_encoder.encode_sources = Mock(side_effect=torch.OutOfMemoryError())
    ensemble = difnb.Ensemble([failing_encoder, clip], model=False).fit(three_class_data.images, three_class_data.labels)
    assert ensemble.encoders_ == [clip]
    assert ensemble.notes_ == ["Continuing without mini-clip: it does not fit in memory."]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")])
def test_fit_continues_if_the_time_estimate_runs_out_of_memory(clip, three_class_data, monkeypatch, capsys, error):
    monkeypatch.setattr(ensemble_module, "measure_pass_seconds", Mock(side_effect=error))
    difnb.choose(three_class_data.images, three_class_data.labels, encoder=clip, model=False)
    assert "time is unknown" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Incomplete copy")
@pytest.mark.parametrize(("name", "expected"), [("pets", True), ("cifar10", True), ("omniglot", False)])
def test_photographs_are_detected_in_public_data(reference_data, name, expected):
    assert are_photographs(difnb.load_data(name, root=reference_data / name).test.images) == expected
