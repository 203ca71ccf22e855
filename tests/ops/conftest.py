import pytest
import torch

import opdkern.kernels

pytest.register_assert_rewrite("oracle")

CUDA = torch.cuda.is_available()
BACKENDS = ["native", "native-avx2", "native-baseline", "portable"]


@pytest.fixture(params=[*BACKENDS, pytest.param("triton", marks=[pytest.mark.gpu] if CUDA else [])])
def device(request, monkeypatch):
    """Runs the test on each back end, and gives the device for its tensors."""
    name, _, instruction_set = request.param.partition("-")
    monkeypatch.setenv("OPDKERN_BACKEND", name)
    monkeypatch.setenv("OPDKERN_CPU", instruction_set)
    device = torch.device("cuda" if name == "triton" and CUDA else "cpu")
    assert opdkern.kernels.select(device, torch.float32).name == name
    return device


@pytest.fixture
def best_device():
    """For what is written once above the back ends."""
    return torch.device("cuda" if CUDA else "cpu")


@pytest.fixture
def chunk_rows(monkeypatch):
    """Sets the rows in a chunk, so that small inputs take many."""

    def choose(device, rows):
        monkeypatch.setattr(
            type(opdkern.kernels.select(device, torch.float32)), "chunk_rows", lambda self: (rows, rows)
        )

    return choose


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
