"""Finds the place in a host where our ops go, and refuses a version in which it has moved."""

import importlib
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch


class Hook(NamedTuple):
    """A function that a host's module calls by name. `tested` is the host's version that has it."""

    module: str
    name: str
    tested: str

    def require(self, parameters: str | None = None, *, within: str = "") -> Any:
        """Returns the module. `parameters` are the function's, or its attribute `within`'s, separated by spaces."""
        try:
            module = importlib.import_module(self.module)
            function = operator.attrgetter(f"{self.name}.{within}".rstrip("."))(module)
        except AttributeError:
            raise self._moved("is gone") from None
        except ModuleNotFoundError as error:
            if not f"{self.module}.".startswith(f"{error.name}."):
                raise  # One of the host's own dependencies.
            raise self._moved("is gone") from None
        found = " ".join(inspect.signature(function).parameters)
        if parameters is not None and found != parameters:
            raise self._moved(f"takes ({found}) instead of ({parameters})")
        return module

    @contextmanager
    def swapped(self, replacement: Callable[..., Any], *, method: str | None = None) -> Iterator[None]:
        """The host calls `replacement` (as the hook's `method`, if given) within the block, and must do so."""
        stand_in = _StandIn(replacement)
        if method:
            setattr(stand_in, method, stand_in)
        with patch.object(importlib.import_module(self.module), self.name, stand_in):
            yield
        if not stand_in.called:
            raise self._moved("was not called")

    def _moved(self, how: str) -> ValueError:
        host = self.module.partition(".")[0]
        version = importlib.import_module(host).__version__
        return ValueError(
            f"opdkern does not support {host} {version}: {self.module}.{self.name} {how}. "
            f"Install {host}=={self.tested}, or use {host} without the drop-in"
        )


class _StandIn:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.called = function, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        return self.function(*args, **kwargs)
