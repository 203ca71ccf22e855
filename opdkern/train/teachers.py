"""From a teacher and the settings to a method."""

from opdkern.methods import ExactOPD, Method, SampledOPD
from opdkern.rollout import LanguageModel, LocalTeacher
from opdkern.train.config import Config


def distillation(config: Config, teacher: LanguageModel) -> Method:
    """The method that `loss.*` describes."""
    loss = config.loss
    if loss.kind == "sampled":
        scorer = LocalTeacher(teacher, config.micro_batch_tokens)
        return SampledOPD(scorer, sampling_temperature=config.sampling.temperature, **loss.op_options())
    return ExactOPD(teacher, kind=loss.kind, **loss.op_options())


def kl_meter(teacher: LanguageModel) -> Method:
    """Its loss is the reverse KL at temperature 1, as exactly as this teacher allows. It also gives the `entropy`."""
    return ExactOPD(teacher)
