"""Load a student and a teacher, and make them agree on how to stop."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from opdkern.rollout import LanguageModel, LocalTeacher, Rollout, Teacher
from opdkern.rollout.teacher import AnyTeacher
from opdkern.rollout.vllm_teacher import ServedTeacher
from opdkern.tasks.prompts import Prompt
from opdkern.train.config import Config
from opdkern.train.loading import load_frozen, load_part, load_student
from opdkern.train.teachers import connect_teacher
from opdkern.train.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pair:
    student: LanguageModel
    teacher: AnyTeacher | None  # None if the config names none
    tokenizer: transformers.PreTrainedTokenizerBase
    stop_ids: list[int]  # either model's, the student's usual one first


def load_pair(config: Config, vocabulary: Vocabulary, device: torch.device, dtype: torch.dtype) -> Pair:
    served = connect_teacher(config, vocabulary) if config.teacher_server.url else None
    student = load_student(config, vocabulary.size, device, dtype)
    tokenizer, ours = vocabulary.encoder.tokenizer, ranked_stop_ids(student, "student", vocabulary)
    if not config.teacher:
        return Pair(student, None, tokenizer, ours)

    teacher: AnyTeacher = served or load_frozen(config, "teacher", vocabulary.size, device, dtype)
    if isinstance(teacher, ServedTeacher):
        declared = _stop_ids(_generation_config(config), vocabulary.eos_ids["teacher"], vocabulary.size)
        theirs = _likeliest_first(declared, teacher, vocabulary)
    else:
        theirs = ranked_stop_ids(teacher, "teacher", vocabulary)
    if ours and theirs and ours[0] != theirs[0]:
        logger.warning(
            "The student stops with %s and the teacher with %s: the teacher's stop will count as the student's.",
            *tokenizer.convert_ids_to_tokens([ours[0], theirs[0]]),
        )
        if isinstance(teacher, ServedTeacher):
            teacher = replace(teacher, swaps={ours[0]: theirs[0], theirs[0]: ours[0]})
        else:
            swap_outputs(teacher, ours[0], theirs[0])
    return Pair(student, teacher, tokenizer, list(dict.fromkeys(ours + theirs)))


def declared_stop_ids(model: LanguageModel, eos_id: int | None) -> list[int]:
    return _stop_ids(model.module.generation_config, eos_id, model.vocab_size)


def ranked_stop_ids(model: LanguageModel, role: str, vocabulary: Vocabulary) -> list[int]:
    """The model's declared stop tokens, likeliest first."""
    declared = declared_stop_ids(model, vocabulary.eos_ids[role])
    return _likeliest_first(declared, LocalTeacher(model, micro_batch_tokens=1024), vocabulary)


def _stop_ids(generation: Any, eos_id: int | None, vocab_size: int) -> list[int]:
    declared = generation.eos_token_id
    listed = [*(declared if isinstance(declared, list) else [declared]), eos_id]
    return sorted({index for index in listed if index is not None and index < vocab_size})


def _generation_config(config: Config) -> Any:
    """The teacher's, as loading its weights would find it."""
    try:
        return load_part(transformers.GenerationConfig, config, "teacher")
    except ValueError:  # the file is optional
        return transformers.GenerationConfig.from_model_config(load_part(transformers.AutoConfig, config, "teacher"))


def _likeliest_first(ids: list[int], model: Teacher, vocabulary: Vocabulary) -> list[int]:
    """Configs list several stop tokens, and do not say which ends a reply."""
    if len(ids) < 2:
        return ids
    question = vocabulary.encoder([{"role": "user", "content": "Say hello."}])
    answer = tuple(vocabulary.encoder.tokenizer.encode("Hello!", add_special_tokens=False))
    logprobs = model.logprobs([Rollout(Prompt([], ids=question + answer), (index,)) for index in ids], 1.0)
    return [ids[place] for place in torch.cat(logprobs).argsort(descending=True)]


@torch.no_grad()
def swap_outputs(model: LanguageModel, first: int, second: int) -> None:
    """Exchange two tokens in what the model predicts, but not in what it reads.

    Otherwise the teacher punishes the only way in which the student knows to stop, and responses grow to the limit.
    """
    head: Any = model.module.get_output_embeddings()
    for name, parameter in list(head.named_parameters()):
        swapped = parameter.clone()  # the input embedding may share this tensor
        swapped[[first, second]] = parameter[[second, first]]
        setattr(head, name, torch.nn.Parameter(swapped, requires_grad=False))
