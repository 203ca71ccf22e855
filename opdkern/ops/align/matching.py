"""Which turns of sibling rollouts face the same decision, and where a trajectory's decisions change."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opdkern.ops import checks
from opdkern.ops.align.layout import Lengths, Trajectories, offsets, require_finite, vector

# Tasks are matched together until their similarities would pass this many, which a CPU's cache still holds.
_BLOCK_ENTRIES = {"cpu": 1 << 19}
_DEVICE_BLOCK_ENTRIES = 1 << 26
# Below every cosine, and far enough that a softmax gives it nothing.
_INELIGIBLE = -1e30


class Matches(NamedTuple):
    """A row for each target turn. Its sources come best first, and an unused slot has source -1 and zeros."""

    sources: Tensor  # [turns, top_k]
    similarity: Tensor  # [turns, top_k]
    weights: Tensor  # [turns, top_k]; they sum to 1 where there is a source
    alpha: Tensor  # [turns]: how far the sources replace the turn's own teacher
    distance: Tensor  # [turns]: Jensen-Shannon divergence in bits from the previous turn's profile; NaN if undefined
    candidates: Tensor  # [turns]: sources before `keep`. The profile is usable where there is one
    profile_entropy: Tensor  # [turns], in nats; NaN where the profile is not usable
    eligible_similarity: Tensor  # [turns]: the mean over all eligible sources; NaN where there are none


class MatchSettings(NamedTuple):
    gamma: float
    top_k: int
    tau_match: float
    tau_profile: float
    alpha_max: float


def match_turns(
    student_embeddings: Tensor,
    teacher_embeddings: Tensor,
    lengths: Lengths,
    *,
    student_valid: Tensor | None = None,
    teacher_valid: Tensor | None = None,
    gamma: float = 0.8,
    top_k: int = 3,
    tau_match: float = 0.1,
    tau_profile: float = 0.1,
    alpha_max: float = 0.8,
    keep: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Matches:
    """Matches each turn's student thinking with the teacher's thinking at turns of its task's other rollouts.

    The embeddings are [turns, width], and need not be normalised. `lengths[task][rollout]` counts turns, in the rows'
    order. The `valid` flags mark turns whose thinking is present. A turn's sources are the best turn of each
    sibling, if its cosine reaches `gamma`, and at most `top_k`. `keep(sources, targets)` is the action filter: given
    flat turn indices of the chosen pairs, it returns which of them stay.
    """
    trajectories = Trajectories.checked(lengths)
    trajectories.require_siblings()
    checks.floats("student_embeddings", student_embeddings)
    turns, device = trajectories.total_turns, student_embeddings.device
    checks.floats("teacher_embeddings", teacher_embeddings, device)
    if student_embeddings.shape != teacher_embeddings.shape or student_embeddings.shape[:-1] != (turns,):
        raise ValueError(
            f"student_embeddings and teacher_embeddings must both be [{turns}, width], for lengths' {turns} turns; "
            f"got {tuple(student_embeddings.shape)} and {tuple(teacher_embeddings.shape)}"
        )
    if checks.number("gamma", gamma, -1, 1) == 1:
        raise ValueError(f"gamma must be below 1; got {gamma}")
    checks.count("top_k", top_k, optional=False)
    settings = MatchSettings(
        gamma,
        top_k,
        checks.number("tau_match", tau_match, 1e-6),
        checks.number("tau_profile", tau_profile, 1e-6),
        checks.number("alpha_max", alpha_max, 0, 1),
    )
    student, student_scale, student_valid = _side("student", student_embeddings, student_valid)
    teacher, teacher_scale, teacher_valid = _side("teacher", teacher_embeddings, teacher_valid)

    def write_cosines(task: slice, out: Tensor) -> None:
        out.addmm_(student[task], teacher[task].T, beta=0).mul_(student_scale[task, None]).mul_(teacher_scale[task])

    return match_by_similarity(write_cosines, trajectories, student_valid, teacher_valid, settings, keep)


def _side(role: str, embeddings: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Embeddings in fp32, their inverse lengths and their flags."""
    embeddings = embeddings.detach().float()
    lengths = torch.linalg.vector_norm(embeddings, dim=1)
    if valid is None:
        valid = torch.ones_like(lengths, dtype=torch.bool)
    valid = vector(f"{role}_valid", valid, len(lengths), "turn", lengths.device).bool()
    require_finite(f"{role}_embeddings", torch.where(valid, lengths, 0), "turn")
    return embeddings, 1 / lengths.clamp(min=1e-12), valid


def _task_groups(task_turns: list[int], limit: int) -> Iterator[range]:
    start, widest = 0, 0
    for task, turns in enumerate(task_turns):
        if task > start and (task + 1 - start) * max(widest, turns) ** 2 > limit:
            yield range(start, task)
            start, widest = task, 0
        widest = max(widest, turns)
    yield range(start, len(task_turns))


def match_by_similarity(
    write_similarity: Callable[[slice, Tensor], None],
    trajectories: Trajectories,
    student_valid: Tensor,
    teacher_valid: Tensor,
    settings: MatchSettings,
    keep: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Matches:
    """`write_similarity(turns, out)` fills one task's [target, source] block. No batch-wide matrix exists."""
    device, task_turns = student_valid.device, trajectories.task_turns
    task_starts, first_rollouts = offsets(torch.tensor(task_turns)).tolist(), offsets(trajectories.rollouts).tolist()
    parts = []
    for tasks in _task_groups(task_turns, _BLOCK_ENTRIES.get(device.type, _DEVICE_BLOCK_ENTRIES)):
        widest = max(task_turns[task] for task in tasks)
        block = torch.empty(len(tasks), widest, widest, dtype=torch.float32, device=device)
        for slot, task in enumerate(tasks):
            size = task_turns[task]
            write_similarity(slice(task_starts[task], task_starts[task + 1]), block[slot, :size, :size])
        turns = slice(task_starts[tasks.start], task_starts[tasks.stop])
        rollouts = [trajectories.turns[first_rollouts[task] : first_rollouts[task + 1]] for task in tasks]
        rollout_turns = torch.nn.utils.rnn.pad_sequence(rollouts, batch_first=True)
        parts.append(
            _match_block(block, rollout_turns, student_valid[turns], teacher_valid[turns], turns.start, settings)
        )
    sources, similarity, distance, entropy, eligible_similarity = (
        torch.cat(column) for column in zip(*parts, strict=True)
    )

    chosen = similarity >= settings.gamma
    candidates = chosen.sum(1)
    if keep is not None:
        targets, slots = chosen.nonzero().unbind(1)
        kept = vector("keep's result", keep(sources[targets, slots], targets), len(targets), "pair", device)
        chosen[targets, slots] = kept.bool()
    similarity = torch.where(chosen, similarity, 0)
    weights = torch.where(chosen, similarity / settings.tau_match, _INELIGIBLE).softmax(1) * chosen
    confidence = (weights * ((similarity - settings.gamma) / (1 - settings.gamma)).clamp(0, 1)).sum(1).clamp(max=1)

    usable = candidates > 0
    defined = usable & usable.roll(1)
    defined[offsets(trajectories.turns)[:-1].to(device)] = False
    return Matches(
        torch.where(chosen, sources, -1),
        similarity,
        weights,
        settings.alpha_max * confidence,
        torch.where(defined, distance, math.nan),
        candidates,
        torch.where(usable, entropy, math.nan),
        eligible_similarity,
    )


def _entropy(probabilities: Tensor) -> Tensor:
    return -probabilities.clamp(min=1e-37).log_().mul_(probabilities).sum(-1)


def _match_block(
    block: Tensor,
    rollout_turns: Tensor,
    student_valid: Tensor,
    teacher_valid: Tensor,
    first_turn: int,
    settings: MatchSettings,
) -> tuple[Tensor, ...]:
    """Per-turn results of some tasks, whose similarities are padded to [tasks, target, source]."""
    longest = int(rollout_turns.max())
    rollout_turns = rollout_turns.to(block.device)
    tasks, width, _ = block.shape
    ends, positions = rollout_turns.cumsum(1), torch.arange(width, device=block.device)
    real = positions < ends[:, -1:]
    rollout = (positions[:, None] >= ends[:, None]).sum(2)
    targets, sources = (real.masked_scatter(real, valid) for valid in (student_valid, teacher_valid))
    eligible = (
        (rollout[:, :, None] != rollout[:, None]).logical_and_(targets[:, :, None]).logical_and_(sources[:, None])
    )

    # Padding and missing thinking may have left anything here.
    block = block.clamp_(-1, 1).masked_fill_(~eligible, 0)
    mean = block.sum(2) / eligible.sum(2, dtype=torch.int32)
    block.masked_fill_(~eligible, _INELIGIBLE)

    # A rollout's last turn pads it out, which changes no maximum. Rollouts that a task lacks are struck out after.
    starts = ends - rollout_turns
    columns = torch.minimum(starts[:, :, None] + torch.arange(longest, device=block.device), ends[:, :, None] - 1)
    best, turn = block.gather(2, columns.view(tasks, 1, -1).expand(-1, width, -1)).unflatten(2, (-1, longest)).max(3)
    best.masked_fill_(rollout_turns[:, None] == 0, _INELIGIBLE)
    turn += (first_turn + offsets(ends[:, -1])[:-1, None] + starts)[:, None]
    best, order = best.sort(dim=2, descending=True, stable=True)
    slots = (0, settings.top_k - best.shape[2])
    best = torch.nn.functional.pad(best, slots, value=_INELIGIBLE)
    turn = torch.nn.functional.pad(turn.gather(2, order), slots)

    profiles = block.div_(settings.tau_profile).softmax(2)
    entropy = _entropy(profiles)
    excess = _entropy(profiles[:, 1:].lerp(profiles[:, :-1], 0.5)) - (entropy[:, 1:] + entropy[:, :-1]) / 2
    distance = torch.nn.functional.pad((excess / math.log(2)).clamp_(0, 1), (1, 0))
    return tuple(values[real] for values in (turn, best, distance, entropy, mean))
