"""Operands for a host's loss and its drop-in, and their comparison."""

import torch

ROWS, TOKENS, WIDTH, VOCAB = 4, 7, 16, 61


def draw(*shape, std=1.0, trainable=False):
    return (torch.randn(shape) * std).requires_grad_(trainable)


def assert_near(found, expected, tolerance=2e-5):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= tolerance * expected.norm()


def assert_same_loss(found, expected, trained):
    """Scaled on the way back, as under gradient accumulation."""
    assert_near(found, expected)
    gradients = (torch.autograd.grad(0.3 * loss, trained) for loss in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert theirs.norm() > 0
        assert_near(ours, theirs)
