"""Compiles, for real GPUs and without one, every kernel variant that the back end launches."""

import itertools
import os
import re
import subprocess
import sys
import tempfile
import types

import pytest
import torch

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_every_kernel_compiles_without_spills(architecture):
    # In a process of its own, since this one may have defined the kernels for the interpreter.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([sys.executable, __file__, str(architecture)], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    usage = re.findall(r"^(\w+) REG:\d+ STACK:(\d+)", run.stdout, re.MULTILINE)
    from opdkern.kernels import triton_kernels

    assert {name for name, _ in usage} == {name for name in vars(triton_kernels) if name.endswith("_kernel")}
    assert all(stack == "0" for _, stack in usage), run.stdout


def compile_launch(kernel, programs, *args, **constants):
    from opdkern.kernels.cuda import LAUNCH_OPTIONS

    compiled = kernel.warmup(*args, grid=(programs,), **constants, **LAUNCH_OPTIONS)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    print(kernel.__name__, re.search(r"REG:\d+ STACK:\d+", usage)[0], constants)


def launch_variants(backend):
    from opdkern.kernels.interface import KINDS, REGULATIONS, Logits, Rectification, SoftmaxGradient

    stats, column = torch.empty(2, 9), torch.empty(2, 1)
    # An aligned projection; capped fp16 logits with an odd vocabulary; the smallest tile there is.
    plain = Logits(torch.empty(2, 4096)), torch.empty(2, 4096).bfloat16()
    capped = Logits(torch.empty(2, 4099).half(), 1.0, 30.0), torch.empty(2, 4099).half()
    narrow = Logits(torch.empty(2, 1).bfloat16()), torch.empty(2, 1)
    for logits, out in (plain, capped, narrow):
        backend.softmax_stats(logits, stats)
        backend.softmax_gradient(logits, SoftmaxGradient(stats, stats[:, :2], column, column), 0, out)
    backend.scale_rows(plain[0].raw, torch.empty(()), plain[1])
    modes = [(True, None), (True, column), (False, column)]
    variants = [*itertools.product([plain], KINDS, modes), *itertools.product([capped], KINDS, modes[1:2])]
    for (logits, out), kind, (find_stats, upstream) in [*variants, (narrow, "jsd", modes[1])]:
        out = None if upstream is None else out
        backend.divergence(logits, logits, kind, 0.5, stats, find_stats=find_stats, upstream=upstream, out=out)
    for regulation, values in zip(REGULATIONS, (column, plain[0].raw, stats), strict=True):
        backend.advantages(values, values, values > 0 if regulation else None, regulation, -1.0, 1.0, False)
    for mixture, weights in [(True, stats), (False, column)]:
        counts, flat = torch.empty(2).long(), torch.empty(100)
        backend.rectify(Rectification(counts, counts, flat, flat, flat, weights, flat), mixture)


if __name__ == "__main__":
    from triton.backends.compiler import GPUTarget

    from opdkern.kernels.cuda import Triton

    # A driver that only names the target, so that arguments are specialised exactly as at a launch.
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
        )
    )
    compiler = Triton()
    compiler.launch = compile_launch
    launch_variants(compiler)
