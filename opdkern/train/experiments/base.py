"""What the training loop needs from a method and its surroundings."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import islice

from opdkern.methods import Method
from opdkern.rollout import LanguageModel, Rollout, Sampler, StudentSampler
from opdkern.tasks.prompts import Prompt, shuffled_batches
from opdkern.train.config import Config
from opdkern.train.data import prepare_data
from opdkern.train.engines import check_engine, open_engine
from opdkern.train.evaluation import Evaluation
from opdkern.train.folder import RunFolder
from opdkern.train.hardware import choose_device, choose_dtype
from opdkern.train.pair import load_pair
from opdkern.train.vocabulary import Vocabulary


class Experiment(ABC):
    """Subclasses make their cheap checks first, raising `ValueError`, since this constructor loads the weights."""

    method: Method
    description: str  # for the start of a run: who learns what from whom
    mini_batch_size: int | None = None  # rollouts for each optimiser update; None is the whole step
    snapshot: LanguageModel | None = None  # a copy of the student from part-way, which checkpoints must hold

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        self.config, self.vocabulary = config, vocabulary
        check_engine(config)
        device = choose_device(config.device)
        self.pair = load_pair(config, vocabulary, device, choose_dtype(config.precision, device))
        self.engine = open_engine(config, vocabulary, self.pair.student, self.pair.stop_ids)
        self.sampler: Sampler = StudentSampler(self.engine, config.sampling.max_tokens, config.sampling.temperature)

    def start(self, folder: RunFolder, steps_done: int = 0) -> None:
        """Runs once, before any step or evaluation. A resumed run has its weights back by then."""
        self.folder = folder

    @abstractmethod
    def training_data(self) -> Iterable[object]:
        """Each prompt or task that is trained on."""

    def data_digest(self) -> str:
        digest = hashlib.sha256()
        for item in self.training_data():
            digest.update(repr(item).encode())
        return digest.hexdigest()

    @abstractmethod
    def sample(self, step: int, seed: int) -> list[Rollout]:
        """The step's rollouts, from the current weights."""

    def finish_step(self, step: int) -> dict[str, float]:
        """Runs after the step's update, and returns metrics to add."""
        return {}

    @abstractmethod
    def evaluate(self, seed: int) -> Evaluation | None:
        """None if evaluation is off."""

    def close(self) -> None:  # noqa: B027
        """Runs however the run ends."""


class PromptExperiment(Experiment):
    """One that answers the prompts of a file, `samples_per_prompt` times each and side by side."""

    def __init__(self, config: Config, vocabulary: Vocabulary, rows: list[Prompt], eval_rows: list[Prompt]) -> None:
        self.prompts, self.held_out = prepare_data(config, vocabulary, rows, eval_rows)
        if (config.loss.top_k or 0) > vocabulary.size:
            raise ValueError(f"loss.top_k is {config.loss.top_k}, but the vocabulary has {vocabulary.size} tokens")
        self._batches = shuffled_batches(self.prompts, config.batch_size, config.seed)
        super().__init__(config, vocabulary)

    def start(self, folder: RunFolder, steps_done: int = 0) -> None:
        super().start(folder)
        self._batches = islice(self._batches, steps_done, None)

    def training_data(self) -> Iterable[object]:
        return (prompt.ids for prompt in self.prompts)

    def sample(self, step: int, seed: int) -> list[Rollout]:
        prompts = [prompt for prompt in next(self._batches) for _ in range(self.config.samples_per_prompt)]
        return self.sampler.sample(prompts, seed)
