"""Reference numbers recorded from other implementations. OPDKERN_CASES names another folder of such files."""

import json
import os
from pathlib import Path


def load_cases(name):
    return json.loads((Path(os.environ.get("OPDKERN_CASES") or Path(__file__).parent / "cases") / name).read_text())
