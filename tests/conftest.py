import os

import torch

# Triton reads this when a kernel is defined. Without a GPU, its interpreter runs the real kernels on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Parallel workers that each spin a full thread pool starve one another. Two threads still test the threaded code.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)
