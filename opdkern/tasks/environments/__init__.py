"""Multi-turn text environments, and a pool that plays batches of their episodes in worker processes.

Workers import this package alone, perhaps under Python 3.8: it uses no torch and nothing else from opdkern.
"""

from .episode import Episode, Failure, Turn, check_failures
from .pool import EnvironmentPool
from .process import WorkerError
from .protocol import Environment, Observation
from .registry import make_environment
from .session import Session

__all__ = [
    "Environment",
    "EnvironmentPool",
    "Episode",
    "Failure",
    "Observation",
    "Session",
    "Turn",
    "WorkerError",
    "check_failures",
    "make_environment",
]
