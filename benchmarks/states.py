"""The operands of a race: real or synthetic hidden states, and the per-token inputs that go with them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.real_states import cached_real_states

CHUNK_ROWS = 256


class Shape(NamedTuple):
    width: int
    teacher_width: int
    vocabulary: int


REAL = ("real", "real-swapped")  # swapped, the larger model is the student
SHAPES = {
    "tiny": Shape(32, 48, 1_000),
    "smollm2": Shape(576, 960, 49_152),  # 135M and 360M
    "qwen3": Shape(2_048, 4_096, 151_936),  # 1.7B and 8B
    "gemma3": Shape(1_152, 2_560, 262_144),  # 1B and 4B
}


class Batch(NamedTuple):
    weight: Tensor
    teacher_weight: Tensor
    # The rest have one row for each token.
    hidden: Tensor
    teacher_hidden: Tensor
    tokens: Tensor
    logprobs: Tensor
    teacher_logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    # Too large to keep: these have no columns until `with_logits` is called.
    logits: Tensor
    teacher_logits: Tensor

    def rows(self, rows: slice) -> "Batch":
        return Batch(self.weight, self.teacher_weight, *(tensor[rows] for tensor in self[2:]))

    def with_logits(self) -> "Batch":
        return self._replace(
            logits=self.hidden @ self.weight.T, teacher_logits=self.teacher_hidden @ self.teacher_weight.T
        )

    def miniature(self, rows: int = 64, vocabulary: int = 512) -> "Batch":
        """A batch that runs the same code while allocating next to nothing."""
        small = self.rows(slice(rows))
        return small._replace(
            weight=small.weight[:vocabulary],
            teacher_weight=small.teacher_weight[:vocabulary],
            tokens=small.tokens % vocabulary,
        )


def has_fast_bf16(device: str) -> bool:
    """Where it is emulated, bf16 would slow the peers many times over."""
    from opdkern.train.hardware import choose_dtype

    return device == "cuda" or choose_dtype("auto", torch.device(device)) == torch.bfloat16


def sequence_length(tokens: int) -> int:
    return math.gcd(tokens, 256)


def as_sequences(tensor: Tensor) -> Tensor:
    return tensor.unflatten(0, (-1, sequence_length(len(tensor))))


def row_chunks(rows: int) -> Iterator[slice]:
    return (slice(start, start + CHUNK_ROWS) for start in range(0, rows, CHUNK_ROWS))


def make_batch(source: str, count: int, dtype: torch.dtype, device: torch.device) -> Batch:
    """`count` tokens of the real states, or of synthetic ones of a shape in `SHAPES`."""
    torch.manual_seed(0)
    with device:
        states = _real_states(source, count, device) if source in REAL else _synthetic_states(SHAPES[source], count)
        tokens = states.pop("tokens")
        states = {name: tensor.to(dtype) for name, tensor in states.items()}
        logprobs = _token_logprobs(states["hidden"], states["weight"], tokens)
        # A tenth of the ratios lie well outside PPO's clip and the rest well inside. A ratio at the edge would turn
        # a peer's rounding into the loss of a token's whole gradient, and so overstate its error.
        drift = torch.where(torch.rand(count) < 0.1, 0.6, 0.02) * torch.randn(count).sign()
        # The mean advantage is not zero, so that the relative error of the loss means something.
        advantages = torch.where(torch.arange(count) // sequence_length(count) % 2 == 0, 1.0, -0.5)
        return Batch(
            **states,
            tokens=tokens,
            logprobs=logprobs,
            teacher_logprobs=_token_logprobs(states["teacher_hidden"], states["teacher_weight"], tokens),
            old_logprobs=logprobs + drift,
            advantages=advantages,
            logits=torch.empty(count, 0),
            teacher_logits=torch.empty(count, 0),
        )


def _real_states(source: str, count: int, device: torch.device) -> dict[str, Tensor]:
    with torch.device("cpu"):
        states = torch.load(cached_real_states(), map_location=device)
    if source == "real-swapped":
        for name in ("hidden", "weight"):
            states[name], states[f"teacher_{name}"] = states[f"teacher_{name}"], states[name]
    rows = torch.arange(count) % len(states["tokens"])
    return {name: tensor if name.endswith("weight") else tensor[rows] for name, tensor in states.items()}


def _synthetic_states(shape: Shape, count: int) -> dict[str, Tensor]:
    """Gaussian logits about as peaked as the real ones. The teacher's are the student's plus noise."""
    weight_std, logit_std, disagreement_std = 0.05, 5.5, 1.2

    def draw_hidden(width: int, std: float) -> Tensor:
        return torch.randn(count, width) * (std / weight_std / math.sqrt(width))

    teacher_weight = torch.randn(shape.vocabulary, shape.teacher_width).mul_(weight_std)
    weight = teacher_weight[:, : shape.width].clone()
    hidden = draw_hidden(shape.width, logit_std)
    teacher_hidden = torch.cat([hidden, draw_hidden(shape.teacher_width - shape.width, disagreement_std)], -1)
    tokens = torch.cat([(hidden[rows] @ weight.T).softmax(-1).multinomial(1)[:, 0] for rows in row_chunks(count)])
    return {
        "hidden": hidden,
        "weight": weight,
        "teacher_hidden": teacher_hidden,
        "teacher_weight": teacher_weight,
        "tokens": tokens,
    }


def _token_logprobs(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    weight = weight.float()
    return -torch.cat(
        [
            torch.nn.functional.cross_entropy(hidden[rows].float() @ weight.T, tokens[rows], reduction="none")
            for rows in row_chunks(len(tokens))
        ]
    )
