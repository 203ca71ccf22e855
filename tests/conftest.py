import os

# Threads that spin while they wait starve parallel workers and child processes. OpenMP reads this as torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

# Triton reads this when a kernel is defined. Without a GPU, its interpreter runs the real kernels on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Two threads still test the threaded code.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)
