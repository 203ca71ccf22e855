"""One self-contained HTML page about some runs."""

from importlib.util import find_spec

if find_spec("yaml") is None:
    raise ModuleNotFoundError("reports need yaml: pip install 'opdkern[train]'", name="yaml")
