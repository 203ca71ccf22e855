"""What can be found wrong with an AlignOPSD run before any weights load."""

import logging
import random

from opdkern.methods.align.play import Player
from opdkern.tasks.environments import EnvironmentPool, WorkerError
from opdkern.train.config import Config
from opdkern.train.recipe import SETTINGS
from opdkern.train.schema import missing
from opdkern.train.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def uses_matching(config: Config) -> bool:
    """Matches place the cuts and rectify the gaps."""
    allocation = config.credit.allocation
    return allocation in ("span", "random") or (allocation != "uniform" and config.matching.alpha_max > 0)


def uses_hints(config: Config) -> bool:
    return config.credit.allocation != "uniform" or config.distill.kind is not None


def teacher_tokens(config: Config) -> int:
    return config.matching.teacher_tokens or 4 * config.sampling.max_tokens


def check_settings(config: Config) -> None:
    if config.environment.name is None:
        raise missing("environment.name", SETTINGS["environment.name"])
    if config.samples_per_prompt < 2:
        raise ValueError("samples_per_prompt must be at least 2 when method is align: siblings are compared, got 1")

    def rest_of(section: str, acting: str) -> list[str]:
        return [key for key in SETTINGS if key.startswith(f"{section}.") and key != f"{section}.{acting}"]

    allocation, unrectified = config.credit.allocation, config.matching.alpha_max == 0
    thresholds = ["credit.quantile", "credit.theta_max"]
    spans = [*thresholds, "credit.theta_min", "credit.min_span", "credit.max_span", "matching.tau_profile"]
    dead_under = {
        "span": [],
        "random": thresholds,
        "turn": spans,
        "token": [*spans, "credit.eta"],
        "uniform": [*rest_of("credit", "allocation"), "matching."],
    }
    rectification = [f"matching.{name}" for name in ("top_k", "action_threshold", "tau_match", "aggregation")]
    for applies, names, reason in (
        (True, ["loss.", "prompts.overlong"], "method is align"),
        (True, dead_under[allocation], f"credit.allocation is {allocation}"),
        (unrectified, rectification, "matching.alpha_max is 0"),
        (not uses_matching(config), rest_of("matching", "alpha_max"), "no turns are matched"),
        (config.distill.kind is None, ["distill."], "distill.kind is null"),
        (config.distill.kind != "sdar", ["distill.gate_beta"], "distill.kind is not sdar"),
        (config.eval.prompts == 0, ["agent.eval_temperature"], "eval.prompts is 0"),
        (config.imitation.updates == 0, ["imitation."], "imitation.updates is 0"),
        (config.advantage.invalid_penalty == 0, ["advantage.invalid_residual"], "advantage.invalid_penalty is 0"),
        (not config.agent.turns_per_update, ["policy.clip", "policy.dual_clip"], "agent.turns_per_update is null"),
    ):
        if applies:
            config.refuse_changes(names, reason)


def prompt_limit(config: Config, vocabulary: Vocabulary) -> int:
    responses = {"sampling.max_tokens": config.sampling.max_tokens}
    if uses_matching(config):
        responses["matching.teacher_tokens"] = teacher_tokens(config)
    key, longest = max(responses.items(), key=lambda item: item[1])
    if vocabulary.context is None:
        return config.prompts.max_tokens
    if longest >= vocabulary.context:
        raise ValueError(f"{key} is {longest}, which leaves no room for a prompt in a context of {vocabulary.context}")
    return min(config.prompts.max_tokens, vocabulary.context - longest)


def split_tasks(config: Config, pool: EnvironmentPool) -> tuple[list[str], list[str]]:
    """Tasks for training and for evaluation, with none in common. The held-out ones do not depend on the seed."""
    try:
        tasks, evaluated = pool.tasks("train"), pool.tasks("eval") if config.eval.prompts else []
    except WorkerError as error:
        raise ValueError(f"the environment's tasks cannot be listed: {error.failure.cause}") from None
    held_out = random.Random(0).sample(evaluated, min(config.eval.prompts, len(evaluated)))
    reserved = set(held_out)
    training = [task for task in tasks if task not in reserved]
    if not training:
        raise ValueError("every training task is held out; give the splits different tasks, or set eval.prompts to 0")
    return training, held_out


def check_first_turn(config: Config, player: Player, task: str) -> None:
    (episode,) = player.pool.reset([task])
    if episode.failure:  # one failure does not stop a run
        return
    player.prompts.student(episode)
    if uses_hints(config) and not episode.skills:
        logger.warning("Task %r has no skill notes, so the teacher knows no more than the student.", task)
    if config.imitation.updates:
        try:
            player.pool.demonstrate([episode])
        except WorkerError as error:
            raise ValueError(f"imitation.updates needs a scripted player: {error.failure.cause}") from None
