"""Checkpointing of the pretraining optimizer."""

from itertools import count

import pytest
import torch
from torch import nn

from difnb.pretraining.trainer import train_network
from difnb.utils import checkpoints


def train_regression(checkpoint_path, interrupt_step=None, seed=0):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    step_counter = count()

    def compute_loss(rng):
        if next(step_counter) == interrupt_step:
            raise KeyboardInterrupt
        inputs = torch.randn(32, 8)
        return (network(inputs) - inputs[:, :1].sin()).square().mean()

    return train_network(network, compute_loss, 12, 0.1, checkpoint_path, seed)


def test_resumed_pretraining_has_identical_losses(tmp_path, monkeypatch):
    expected = train_regression(tmp_path / "uninterrupted.pt")
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train_regression(tmp_path / "resumed.pt", interrupt_step=7)
    assert train_regression(tmp_path / "resumed.pt", interrupt_step=5) == expected  # Five steps remain, so none is interrupted.


def test_checkpoint_with_other_seed_is_rejected(tmp_path):
    train_regression(tmp_path / "network.pt")
    with pytest.raises(ValueError, match="another step count, learning rate or seed"):
        train_regression(tmp_path / "network.pt", seed=1)
