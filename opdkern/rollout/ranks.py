"""The processes of one run. All of them hold the whole step's rollouts, and share out only the heavy work.

So every count, threshold and normaliser is the global one, and no method knows of ranks. All ranks must call
`gather`, `spread` and `on_first` together. In a single process these just do the work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather[Item](value: Item) -> list[Item]:
    """Every rank's value, in order. Any tensors in it must be on the CPU."""
    if size() == 1:
        return [value]
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value)
    return values


def spread[Item, Result](work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
    """`work(items)`, with each rank doing a run of neighbours. A rank left with none does not call `work`."""
    share = items[len(items) * index() // size() : len(items) * (index() + 1) // size()]
    return [result for results in gather(work(share) if share else []) for result in results]


def on_first[Result](work: Callable[[], Result]) -> Result:
    """`work()` on rank 0 alone. Every rank gets its result, or its exception."""
    result: Any = None
    failure = None
    if index() == 0:
        try:
            result = work()
        except Exception as error:
            failure = error
    result, failure = gather((result, failure))[0]
    if failure:
        raise failure
    return result
