"""From the settings to a served teacher, and from any teacher to a method."""

from opdkern.methods import ExactOPD, Method, SampledOPD
from opdkern.methods.opd import TopKOPD
from opdkern.rollout import LocalTeacher, Rollout, Teacher
from opdkern.rollout.teacher import AnyTeacher
from opdkern.rollout.vllm_teacher import ServedTeacher
from opdkern.tasks.prompts import Prompt
from opdkern.train.config import Config
from opdkern.train.servers import connect, longest_sequence
from opdkern.train.vocabulary import Vocabulary

_SAMPLE_TEXT = "a served teacher must share the tokens of its student: 1234.5, naïve, 世界"


def check_teacher(config: Config) -> None:
    served = config.teacher_server
    if served.url is None:
        return config.refuse_changes([served.prefix], "teacher_server.url is not set")
    if config.teacher is None:
        raise ValueError("teacher_server.url needs teacher: the name or folder that its tokenizer comes from")
    local_only = ["loss.temperature", "loss.top_k", "loss.approximate", "memory.teacher"]
    config.refuse_changes(local_only, "the teacher is served")
    if served.tail == "bucket":
        config.refuse_changes(["teacher_server.logprob_floor", "teacher_server.max_loss"], "the tail is a bucket")
    elif config.loss.kind != "forward_kl":
        raise ValueError(f"teacher_server.tail is 'cut', which needs loss.kind forward_kl, not {config.loss.kind}")


def connect_teacher(config: Config, vocabulary: Vocabulary) -> ServedTeacher:
    """Raises unless the server has this teacher and its tokens, and will answer the run's requests."""
    check_teacher(config)
    served = config.teacher_server
    if served.top_k > vocabulary.size:
        raise ValueError(f"teacher_server.top_k is {served.top_k}, but the vocabulary has {vocabulary.size} tokens")
    server = connect(served, served.model or config.teacher, served.concurrency)
    # It scores a sequence by continuing it, which takes one more place.
    needed = 1 + longest_sequence(config, vocabulary, config.feedback.max_tokens if config.method == "coach" else 0)
    if server.context < needed:
        raise server.error(
            f"its --max-model-len is {server.context}, and this run may need {needed}: raise it, or lower "
            "prompts.max_tokens, sampling.max_tokens or a coach's feedback.max_tokens"
        )
    ids = vocabulary.encoder.tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False)
    body = {"model": server.model, "prompt": _SAMPLE_TEXT, "add_special_tokens": False}
    if server.request("/tokenize", body, lambda answer: answer["tokens"]) != ids:
        raise server.error(f"{server.model} does not have the tokenizer of {config.teacher}")
    teacher = ServedTeacher(server, vocabulary.size, served.top_k)
    teacher.scores([Rollout(Prompt([], ids=(ids[0],)), (ids[1],))], served.top_k)
    return teacher


def scorer(config: Config, teacher: AnyTeacher) -> Teacher:
    """What gives the teacher's log-probs of sampled tokens."""
    return teacher if isinstance(teacher, ServedTeacher) else LocalTeacher(teacher, config.micro_batch_tokens)


def distillation(config: Config, teacher: AnyTeacher) -> Method:
    """The method that `loss.*` describes."""
    loss, served = config.loss, config.teacher_server
    options = loss.op_options() | {"sampling_temperature": config.sampling.temperature}
    if loss.kind == "sampled":
        return SampledOPD(scorer(config, teacher), **options)
    if isinstance(teacher, ServedTeacher):
        tail = {name: getattr(served, name) for name in ("tail", "logprob_floor", "max_loss")}
        given = {name: options.get(name) for name in ("beta", "sampling_temperature")}
        return TopKOPD(teacher, kind=loss.kind, **given, **tail)
    return ExactOPD(teacher, kind=loss.kind, **options)


def kl_meter(teacher: AnyTeacher) -> Method:
    """Its loss is the reverse KL at temperature 1, or a served teacher's lower bound on it. It also gives `entropy`."""
    return TopKOPD(teacher) if isinstance(teacher, ServedTeacher) else ExactOPD(teacher)
