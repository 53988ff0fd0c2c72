"""The shared training loop and loss scaler."""

import pytest
import torch

from difnb.utils import checkpoints
from difnb.utils.checkpoints import CheckpointStore, create_step_generator
from difnb.utils.training import LossScaler, compute_cosine_decay, run_training

STEP_COUNT = 10


def compute_loss(weight, step):
    return (weight - torch.randn(3, generator=create_step_generator(0, step))).square().sum()


def train_quadratic(directory, interrupt_step=None):
    """Return the trained weight, the buffer of losses and the executed steps."""
    weight = torch.zeros(3, requires_grad=True)
    losses = torch.zeros(STEP_COUNT)
    executed_steps = []

    def accumulate_gradients(step):
        if step == interrupt_step:
            raise KeyboardInterrupt
        loss = compute_loss(weight, step)
        loss.backward()
        losses[step] = loss.item()
        executed_steps.append(step)

    def schedule(step):
        return compute_cosine_decay(step / STEP_COUNT)

    optimizer = torch.optim.Adam([weight], 0.1)
    run_training(accumulate_gradients, [optimizer], STEP_COUNT, schedule, CheckpointStore(directory), "fit", buffers=[losses])
    return weight, losses, executed_steps


def test_loop_matches_torch_cosine_annealing():
    expected = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.Adam([expected], 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    for step in range(STEP_COUNT):
        optimizer.zero_grad()
        compute_loss(expected, step).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(train_quadratic(None)[0], expected)


def test_resumed_run_is_bit_identical(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    expected_weight, expected_losses, _ = train_quadratic(None)
    with pytest.raises(KeyboardInterrupt):
        train_quadratic(tmp_path, interrupt_step=7)
    weight, losses, executed_steps = train_quadratic(tmp_path)
    assert executed_steps == [7, 8, 9]
    assert weight.equal(expected_weight)
    assert losses.equal(expected_losses)


def test_completed_run_is_restored_without_optimizer_state(tmp_path):
    expected_weight, _, _ = train_quadratic(tmp_path)
    weight, _, executed_steps = train_quadratic(tmp_path)
    assert executed_steps == []
    assert weight.equal(expected_weight)
    assert CheckpointStore(tmp_path).load("fit")["optimizers"] == []


def test_overflow_affects_only_its_class():
    scaler = LossScaler(torch.float16, "cpu", initial_scale=8, class_count=2)
    gradient = torch.tensor([[8.0, 16.0], [torch.inf, 8.0]])
    scaler.unscale_gradients([gradient])
    assert gradient.tolist() == [[1, 2], [0, 0]]
    assert scaler.scales.tolist() == [8, 4]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_per_class_clipping_matches_torch(dtype):
    scaler = LossScaler(dtype, "cpu", class_count=2)
    weights = torch.tensor([[3.0, 4.0], [0.1, 0.2]], requires_grad=True)
    scaler.scale_losses(weights.square().sum(1), torch.arange(2)).backward()
    scaler.unscale_gradients([weights.grad], max_norm=2)
    for row, gradient in zip(weights.detach(), weights.grad, strict=True):
        row.grad = 2 * row
        torch.nn.utils.clip_grad_norm_(row, 2)
        torch.testing.assert_close(gradient, row.grad)
