"""How a batch's turns and tokens are laid out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdkern.ops import checks

# lengths[task][rollout] is that trajectory's number of turns. Turns are in that order too.
Lengths = Sequence[Sequence[int]] | Tensor
MAX_TURNS_PER_TASK = 1 << 14


def offsets(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


class Trajectories(NamedTuple):
    """On the CPU."""

    turns: Tensor  # [trajectories]
    rollouts: Tensor  # [tasks]
    task_turns: list[int]

    @classmethod
    def checked(cls, lengths: Lengths) -> "Trajectories":
        tasks = lengths.tolist() if isinstance(lengths, Tensor) else lengths
        try:
            turns = torch.tensor([count for task in tasks for count in task])
        except (TypeError, ValueError):
            turns = torch.empty(0)
        if turns.dtype != torch.long or turns.dim() != 1 or turns.min() < 1 or not all(map(len, tasks)):
            raise ValueError(f"lengths must list, for each task, its rollouts' positive turn counts; got {lengths!r}")
        task_turns = [int(sum(task)) for task in tasks]
        if max(task_turns) > MAX_TURNS_PER_TASK:
            raise ValueError(f"lengths gives one task {max(task_turns)} turns, and the limit is {MAX_TURNS_PER_TASK}")
        return cls(turns, torch.tensor([len(task) for task in tasks]), task_turns)

    @property
    def total_turns(self) -> int:
        return sum(self.task_turns)

    def require_siblings(self) -> None:
        if self.rollouts.min() < 2:
            raise ValueError(f"lengths gives task {int(self.rollouts.argmin())} one rollout; each needs at least two")


def vector(name: str, values: Tensor, size: int, unit: str, device: torch.device) -> Tensor:
    checks.tensor(name, values, device)
    if values.shape != (size,):
        raise ValueError(f"{name} must have one entry for each {unit}, shape ({size},); got {tuple(values.shape)}")
    return values.detach()


def require_finite(name: str, values: Tensor, unit: str) -> None:
    """`values` has an entry for each `unit`, and is finite where the argument is."""
    broken = (~values.isfinite()).nonzero()
    if len(broken):
        raise ValueError(f"{name} must be finite; got {values[broken[0]].item()} for {unit} {int(broken[0])}")


def flat_fp32(values: Tensor) -> Tensor:
    return values.detach().float().contiguous().view(-1)


def token_layout(name: str, values: Tensor, token_counts: Tensor, turns: int) -> tuple[Tensor, Tensor]:
    """Where each turn's entries start in the flattened `values`, and how many of them are tokens."""
    checks.floats(name, values)
    counts = vector("token_counts", token_counts, turns, "turn", values.device)
    if counts.is_floating_point() or counts.dtype == torch.bool:
        raise TypeError(f"token_counts must hold integers; got {counts.dtype}")
    counts = counts.long().contiguous()
    fewest, most, total = torch.stack([*counts.aminmax(), counts.sum()]).tolist()
    if fewest < 1:
        raise ValueError(f"token_counts must be at least 1 for every turn; turn {int(counts.argmin())} has {fewest}")
    if values.shape == (total,):
        return offsets(counts), counts
    if values.dim() == 2 and len(values) == turns and values.shape[1] >= most:
        return torch.arange(turns + 1, device=values.device) * values.shape[1], counts
    raise ValueError(
        f"to fit token_counts, {name} must be packed, ({total},), or padded on the right, ({turns}, {most} or more); "
        f"got {tuple(values.shape)}"
    )
