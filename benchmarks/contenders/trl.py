"""TRL: the functions that its distillation, GKD and GRPO trainers call, with the settings that they pass."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from torch import Tensor

from benchmarks.losses import BETAS, OBJECTIVES, Forward
from benchmarks.states import Batch


def build(loss: str) -> Forward:
    if importlib.util.find_spec("trl") and not importlib.util.find_spec("datasets"):
        _stand_in_for_datasets()

    if loss == "logits_kl":
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
        from trl.experimental.gkd.gkd_trainer import GKDTrainer

        return lambda b: GKDTrainer.generalized_jsd_loss(b.logits, b.teacher_logits, beta=BETAS["reverse_kl"])

    if loss in BETAS:
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

        return lambda b: ChunkedDivergenceFunction.apply(
            b.hidden, b.weight, None, b.teacher_hidden, b.teacher_weight, None, BETAS[loss]
        )[0].mean()

    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    def on_logprobs(b: Batch) -> Tensor:
        bias, temperature, softcap, scale, extra_outputs = None, 1.0, None, 1.0, ()
        logprobs = ChunkedLogProbFunction.apply(
            b.hidden, b.weight, bias, b.tokens, temperature, _CHUNKED_LOGPROB_CHUNK_SIZE, softcap, scale, extra_outputs
        )[0]
        return OBJECTIVES[loss](logprobs, b).mean()

    return on_logprobs


def _stand_in_for_datasets() -> None:
    """TRL's losses never use `datasets`, but the modules that hold them import its classes."""
    datasets = ModuleType("datasets")
    datasets.__spec__ = ModuleSpec("datasets", None)
    for name in ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        setattr(datasets, name, type(name, (), {}))
    sys.modules["datasets"] = datasets
