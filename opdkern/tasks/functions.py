"""The user's own grader: a function in our form, or a reward function written for verl or TRL."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from opdkern.tasks.prompts import Prompt


class FunctionGrader:
    """Passes the function those values that its parameters name."""

    def __init__(self, name: str) -> None:
        self.name, self.function = name, _load(name)
        self.signature = inspect.signature(self.function)
        self.batched = "completions" in self.signature.parameters  # TRL's form

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Raises `ValueError` for a row that lacks something that the function asks for."""
        for prompt in prompts:
            try:
                self.signature.bind(**self._arguments(prompt, "", True))
            except TypeError as error:
                offered = ", ".join(self._offered(prompt, "", True))
                raise ValueError(f"{prompt.place}: {self.name} is {error}; it can take {offered}") from None

    def __call__(self, prompt: Prompt, response: str, stopped: bool = True) -> float | None:
        result = value = self.function(**self._arguments(prompt, response, stopped))
        if self.batched and isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, dict):
            value = value.get("score", value)
        if value is not None and not (hasattr(value, "__float__") and 0 <= float(value) <= 1):
            raise ValueError(f"{prompt.place}: {self.name} must give a grade from 0 to 1, or None; got {result!r:.200}")
        return None if value is None else float(value)

    def _arguments(self, prompt: Prompt, response: str, stopped: bool) -> dict[str, Any]:
        parameters = self.signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {
            name: value
            for name, value in self._offered(prompt, response, stopped).items()
            if takes_all or name in parameters
        }

    def _offered(self, prompt: Prompt, response: str, stopped: bool) -> dict[str, Any]:
        if self.batched:
            as_text = isinstance(prompt.fields.get("prompt"), str)
            values = {
                "prompts": prompt.messages[-1]["content"] if as_text else prompt.messages,
                "completions": response if as_text else [{"role": "assistant", "content": response}],
            }
            return {name: [value] for name, value in {**prompt.fields, **values}.items()}
        answer = {} if prompt.answer is None else {"answer": prompt.answer, "ground_truth": prompt.answer}
        verl = {"solution_str": response, "data_source": None, "extra_info": None}
        return {
            **verl,
            **prompt.fields,
            **answer,
            "response": response,
            "stopped": stopped,
            "messages": prompt.messages,
        }


def _load(name: str) -> Callable[..., Any]:
    where, _, attribute = name.rpartition(":")
    if not (where and attribute):
        raise ValueError(f"grader.function must be FILE.py:NAME or MODULE:NAME, got {name!r}")
    try:
        function = getattr(_run_file(where), attribute) if where.endswith(".py") else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, OSError, SyntaxError) as error:
        raise ValueError(f"grader.function {name!r} cannot be loaded: {error}") from None
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise ValueError(f"grader.function {name!r} is not a plain function")
    return function


def _run_file(path: str) -> Any:
    spec: Any = spec_from_file_location("opdkern_grader", Path(path).expanduser())
    module = sys.modules[spec.name] = module_from_spec(spec)  # dataclasses look their module up
    spec.loader.exec_module(module)
    return module
