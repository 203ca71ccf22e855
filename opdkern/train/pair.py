"""Load a student and a teacher, and make them agree on tokens."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
import transformers

import opdkern
from opdkern.rollout import Batch, LanguageModel, Rollout
from opdkern.tasks.encoding import PromptEncoder
from opdkern.tasks.prompts import Prompt
from opdkern.train.config import Config

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vocabulary:
    """What the two models share. Loading it reads no weights."""

    encoder: PromptEncoder
    size: int  # real tokens, without the rows that pad a head
    context: int | None  # the shorter of the two context lengths, if either is stated
    eos_ids: dict[str, int | None]  # each role's own tokenizer's


@dataclass(frozen=True)
class Pair:
    student: LanguageModel
    teacher: LanguageModel | None  # None if the config names none
    tokenizer: transformers.PreTrainedTokenizerBase
    stop_ids: list[int]  # either model's, the student's usual one first


def load_vocabulary(config: Config) -> Vocabulary:
    roles = ("student", "teacher") if config.teacher else ("student",)
    shapes = [load_part(transformers.AutoConfig, config, role).get_text_config() for role in roles]
    student = teacher = load_part(transformers.AutoTokenizer, config, "student")
    if config.teacher:
        teacher = load_part(transformers.AutoTokenizer, config, "teacher")
        _check_same_tokens(student, teacher)

    template = config.prompts.template
    if template == "teacher" and not teacher.chat_template:
        raise ValueError(f"prompts.template is 'teacher', but {config.teacher or config.student} has no chat template")
    borrow = template == "teacher" or (template == "auto" and teacher.chat_template and not student.chat_template)
    tokenizer = teacher if borrow else student
    if template == "plain":
        tokenizer.chat_template = None

    contexts = [getattr(shape, "max_position_embeddings", None) for shape in shapes]
    return Vocabulary(
        PromptEncoder(tokenizer, config.prompts.template_options),
        size=min(max(tokenizer.get_vocab().values()) + 1, *(shape.vocab_size for shape in shapes)),
        context=min(filter(None, contexts), default=None),
        eos_ids={"student": student.eos_token_id, "teacher": teacher.eos_token_id},
    )


def load_pair(config: Config, vocabulary: Vocabulary, device: torch.device, dtype: torch.dtype) -> Pair:
    # The student's weights stay fp32: at a rate such as 1e-6, an update is lost in bf16's rounding.
    student = LanguageModel(load_weights(config, "student", torch.float32).to(device), vocabulary.size, dtype)
    tokenizer, ours = vocabulary.encoder.tokenizer, _stop_ids(student, "student", vocabulary)
    if not config.teacher:
        return Pair(student, None, tokenizer, ours)

    teacher = LanguageModel(load_weights(config, "teacher", dtype).to(device), vocabulary.size, dtype)
    teacher.module.requires_grad_(False)
    theirs = _stop_ids(teacher, "teacher", vocabulary)
    if ours and theirs and ours[0] != theirs[0]:
        logger.warning(
            "The student stops with %s and the teacher with %s: the teacher's stop will count as the student's.",
            *tokenizer.convert_ids_to_tokens([ours[0], theirs[0]]),
        )
        _swap_outputs(teacher, ours[0], theirs[0])
    return Pair(student, teacher, tokenizer, list(dict.fromkeys(ours + theirs)))


def load_part(loader: Any, config: Config, role: str, **options: Any) -> Any:
    """`from_pretrained` on the model that the setting `role` names."""
    name = attrgetter(role)(config)
    try:
        return loader.from_pretrained(os.path.expanduser(name), trust_remote_code=False, **options)
    except Exception as error:  # the Hub client, tokenizers and safetensors each raise their own
        raise ValueError(f"{role} {name!r} cannot be loaded: {error}") from error


def load_weights(config: Config, role: str, dtype: torch.dtype) -> Any:
    module, report = load_part(
        transformers.AutoModelForCausalLM, config, role, dtype=dtype, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{role} {attrgetter(role)(config)!r} lacks {len(missing)} weights, such as {missing[0]}")
    return module


def _check_same_tokens(student: Any, teacher: Any) -> None:
    """Every id must mean the same to both, though one side may have added tokens that the other lacks."""
    ours, theirs = ({index: token for token, index in side.get_vocab().items()} for side in (student, teacher))
    added = student.added_tokens_decoder.keys() | teacher.added_tokens_decoder.keys()
    for index in sorted((ours.keys() | theirs.keys()) - ((ours.keys() ^ theirs.keys()) & added)):
        if ours.get(index) != theirs.get(index):
            raise ValueError(
                f"student and teacher have different tokenizers: id {index} is {ours.get(index)!r} to "
                f"{student.name_or_path} and {theirs.get(index)!r} to {teacher.name_or_path}"
            )


def declared_stop_ids(model: LanguageModel, eos_id: int | None) -> list[int]:
    declared = model.module.generation_config.eos_token_id
    listed = [*(declared if isinstance(declared, list) else [declared]), eos_id]
    return sorted({index for index in listed if index is not None and index < model.vocab_size})


@torch.no_grad()
def _stop_ids(model: LanguageModel, role: str, vocabulary: Vocabulary) -> list[int]:
    """The model's declared stop tokens, likeliest first. Configs list several, and do not say which ends a reply."""
    ids = declared_stop_ids(model, vocabulary.eos_ids[role])
    if len(ids) < 2:
        return ids
    question = vocabulary.encoder([{"role": "user", "content": "Say hello."}])
    answer = tuple(vocabulary.encoder.tokenizer.encode("Hello!", add_special_tokens=False))
    batch = Batch.of([Rollout(Prompt([], ids=question + answer), (index,)) for index in ids], model.device)
    logprobs = opdkern.linear_logprobs(model.hidden(batch), model.head, batch.tokens)
    return batch.tokens[logprobs.argsort(descending=True)].tolist()


@torch.no_grad()
def _swap_outputs(model: LanguageModel, first: int, second: int) -> None:
    """Exchange two tokens in what the model predicts, but not in what it reads.

    Otherwise the teacher punishes the only way in which the student knows to stop, and responses grow to the limit.
    """
    head: Any = model.module.get_output_embeddings()
    for name, parameter in list(head.named_parameters()):
        swapped = parameter.clone()  # the input embedding may share this tensor
        swapped[[first, second]] = parameter[[second, first]]
        setattr(head, name, torch.nn.Parameter(swapped, requires_grad=False))
