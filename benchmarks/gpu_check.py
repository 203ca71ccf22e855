"""Build in place, run the GPU tests and race the peers: offline, in under ten minutes. Other options go to the race."""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from benchmarks import race

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".wheels"
TOTAL_SECONDS = 570
# The last stage that runs has whatever the others leave.
STAGE_SECONDS = {"build": 120, "doctor": 30, "tests": 150, "credit": 30, "training": 170, "race": TOTAL_SECONDS}
# One loss of each kind: compiling the peers for all of them would not fit in the time.
LOSSES = ["reverse_kl", "policy"]
CONTENDERS = ["floor", "opdkern", "eager", "compiled", "liger", "liger-scaled-ce", "liger-triton", "trl"]
WORKSPACES = ["128", "256", "1024"]


def stage_arguments(output: Path, rehearse: bool, race_options: list[str]) -> dict[str, list[str]]:
    """What to pass to Python for each stage."""
    tests = ["-m", "pytest", "tests/ops", "tests/train/test_train_runs.py", "-q", "-ra", "--tb=short", "--durations=10"]
    # What does not touch the GPU is left to `make test`.
    tests += ["-k", "not (native or portable or without_spills or fsdp2)"]
    racing = ["-m", "benchmarks.race", "--json", str(output / "race.json")]
    if rehearse:
        tests += ["--collect-only", "-q"]
        racing += ["--device", "cpu", "--states", "tiny", "--tokens", "32", "--seconds", "0"]
    else:
        racing += ["--device", "cuda", "--states", "qwen3", "--tokens", "8192", "--seconds", "0.5"]
    if importlib.util.find_spec("xdist"):
        tests += ["-n", str(min(8, (os.cpu_count() or 1) // 2))]  # Each test worker uses two threads.
    if not {"--losses", "--contenders"} & {*race_options}:
        racing += ["--losses", *LOSSES, "--contenders", *CONTENDERS, "--max-workspace", *WORKSPACES]
    return {
        "build": ["setup.py", "build_ext", "--inplace"],
        "doctor": ["-m", "opdkern", "doctor"],
        "tests": tests,
        "credit": ["-m", "benchmarks.span_credit", *(["--device", "cpu", "--tasks", "1"] if rehearse else [])],
        "training": ["-m", "benchmarks.training", *(["--size", "tiny"] if rehearse else [])],
        "race": racing + race_options,
    }


def stage_environment(packages: Path, rehearse: bool) -> dict[str, str]:
    """Unpacks the wheels that were brought along into `packages`, and puts them on the path."""
    for wheel in sorted(WHEELS.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)

    def before(variable: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))

    environment = os.environ | {
        "PYTHONPATH": before("PYTHONPATH", ROOT, packages),
        "PATH": before("PATH", Path(sys.executable).parent),  # CMake and Ninja, if the environment is not activated.
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
    }
    return environment | {"TRITON_INTERPRET": "1"} if rehearse else environment


def run_stage(arguments: list[str], environment: dict[str, str], log: Path, seconds: float) -> str:
    """Returns "ok", or what went wrong."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):  # The whole group: a worker left behind would hold the GPU.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"FAILED: exit status {code}" if code else "ok"


def main(argv: list[str] | None = None) -> int:
    deadline = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "runs" / "gpu-check", help="for logs and results (default: %(default)s)")
    add("--stages", nargs="+", choices=STAGE_SECONDS, default=STAGE_SECONDS, metavar="STAGE", help="of: %(choices)s")
    add("--rehearse", action="store_true", help="on the CPU: race tiny shapes, and only collect the tests")
    args, race_options = parser.parse_known_args(argv)
    if race_options and "race" not in args.stages:
        parser.error(f"{' '.join(race_options)}: these would go to the race, which is not among --stages")
    output = args.output.resolve()
    stages = stage_arguments(output, args.rehearse, race_options)
    race.parse_arguments(stages["race"][2:])  # A missing GPU or a mistyped option should not wait for the tests.

    output.mkdir(parents=True, exist_ok=True)
    if "race" in args.stages:
        (output / "race.json").unlink(missing_ok=True)
    chosen = [name for name in stages if name in args.stages]
    verdicts, summary = [], ""
    with tempfile.TemporaryDirectory(prefix="opdkern-wheels-") as packages:
        environment = stage_environment(Path(packages), args.rehearse)
        for name in chosen:
            start, log = time.monotonic(), output / f"{name}.log"
            limit = TOTAL_SECONDS if name == chosen[-1] else STAGE_SECONDS[name]
            verdicts.append(run_stage(stages[name], environment, log, min(limit, deadline - start)))
            summary += f"{name}: {verdicts[-1]} ({time.monotonic() - start:.0f} s)\n"
            (output / "summary.txt").write_text(summary)
            lines = [line for line in log.read_text(errors="replace").splitlines() if not line.startswith("measuring")]
            print(f"== {name} ==", *(lines if name == "race" else lines[-20:]), sep="\n", flush=True)
            if name == "build" and verdicts[-1] != "ok":
                break
    print(f"== summary (logs are in {output}) ==\n{summary}", end="")
    return int(any(verdict != "ok" for verdict in verdicts))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that stopping the check stops its stage.
    sys.exit(main())
