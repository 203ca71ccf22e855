"""All that a run has done so far, which is what a checkpoint holds."""

import logging
from dataclasses import asdict

from torch import Tensor

from opdkern.rollout import ranks
from opdkern.train.checkpoints import Checkpoint, save_checkpoint
from opdkern.train.evaluation import Evaluation
from opdkern.train.experiments.base import Experiment
from opdkern.train.folder import RunFolder
from opdkern.train.update import Optimizer

logger = logging.getLogger(__name__)


class Progress:
    """The place in the data and the random state need no saving: they follow from `step`."""

    def __init__(self, experiment: Experiment, optimizer: Optimizer, checkpoint: Checkpoint | None) -> None:
        self._experiment, self._optimizer, self._checkpoint = experiment, optimizer, checkpoint
        self.step = self.saved_step = 0
        self.between_steps = True  # false from a step's first update until its end
        self.evaluations: dict[int, Evaluation] = {}
        if checkpoint and checkpoint.state["data"] != experiment.data_digest():
            raise ValueError(
                f"the prompts or tasks are not those that {checkpoint.path} was trained on: restore them, "
                "or start a new run from that run's model"
            )

    def restore(self, folder: RunFolder) -> None:
        """Go back to the checkpoint, or to the start if there is none."""
        if checkpoint := self._checkpoint:
            checkpoint.load_into(self._tensors())
            self.step = self.saved_step = checkpoint.state["step"]
            self._optimizer.skipped = checkpoint.state["skipped_steps"]
            self.evaluations = {int(step): Evaluation(**kept) for step, kept in checkpoint.state["evaluations"].items()}
        ranks.on_first(lambda: folder.rewind(self.step if checkpoint else -1))

    def save(self, folder: RunFolder) -> None:
        keep = self._experiment.config.checkpoint.keep
        if not keep or not self.between_steps or self.step == self.saved_step:
            return
        state = {
            "data": self._experiment.data_digest(),
            "skipped_steps": self._optimizer.skipped,
            "evaluations": {step: asdict(evaluation) for step, evaluation in self.evaluations.items()},
        }
        try:
            save_checkpoint(folder.path, self.step, self._tensors(), state, keep)
            self.saved_step = self.step
        except OSError as error:  # the run itself is sound, and there may be room by the next one
            logger.warning("The checkpoint of step %d was not written: %s", self.step, error)

    def _tensors(self) -> dict[str, Tensor]:
        trained = self._optimizer.parameters
        tensors = {f"student.{name}": weight.detach() for name, weight in trained.items()}
        tensors |= {f"optimizer.{name}": tensor for name, tensor in self._optimizer.state().items()}
        if snapshot := self._experiment.snapshot:
            tensors |= {f"snapshot.{name}": snapshot.module.get_parameter(name).detach() for name in trained}
        return tensors
