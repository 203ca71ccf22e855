"""Load a student and a teacher, and make them agree on how to stop."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import opdkern
from opdkern.rollout import Batch, LanguageModel, Rollout
from opdkern.tasks.prompts import Prompt
from opdkern.train.config import Config
from opdkern.train.loading import load_frozen, load_student
from opdkern.train.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pair:
    student: LanguageModel
    teacher: LanguageModel | None  # None if the config names none
    tokenizer: transformers.PreTrainedTokenizerBase
    stop_ids: list[int]  # either model's, the student's usual one first


def load_pair(config: Config, vocabulary: Vocabulary, device: torch.device, dtype: torch.dtype) -> Pair:
    student = load_student(config, vocabulary.size, device, dtype)
    tokenizer, ours = vocabulary.encoder.tokenizer, _stop_ids(student, "student", vocabulary)
    if not config.teacher:
        return Pair(student, None, tokenizer, ours)

    teacher = load_frozen(config, "teacher", vocabulary.size, device, dtype)
    theirs = _stop_ids(teacher, "teacher", vocabulary)
    if ours and theirs and ours[0] != theirs[0]:
        logger.warning(
            "The student stops with %s and the teacher with %s: the teacher's stop will count as the student's.",
            *tokenizer.convert_ids_to_tokens([ours[0], theirs[0]]),
        )
        _swap_outputs(teacher, ours[0], theirs[0])
    return Pair(student, teacher, tokenizer, list(dict.fromkeys(ours + theirs)))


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
    logprobs = model.root(lambda: opdkern.linear_logprobs(model.hidden(batch), model.head, batch.tokens))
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
