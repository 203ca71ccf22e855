"""The tokens that a student and a teacher share."""

from dataclasses import dataclass
from typing import Any

import transformers

from opdkern.tasks.encoding import PromptEncoder
from opdkern.train.config import Config
from opdkern.train.loading import load_part


class DifferentTokenizers(ValueError):
    pass


@dataclass(frozen=True)
class Vocabulary:
    """What the two models share. Loading it reads no weights."""

    encoder: PromptEncoder
    size: int  # real tokens, without the rows that pad a head
    context: int | None  # the shorter of the two context lengths, if either is stated
    eos_ids: dict[str, int | None]  # each role's own tokenizer's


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


def _check_same_tokens(student: Any, teacher: Any) -> None:
    """Every id must mean the same to both, though one side may have added tokens that the other lacks."""
    ours, theirs = ({index: token for token, index in side.get_vocab().items()} for side in (student, teacher))
    added = student.added_tokens_decoder.keys() | teacher.added_tokens_decoder.keys()
    for index in sorted((ours.keys() | theirs.keys()) - ((ours.keys() ^ theirs.keys()) & added)):
        if ours.get(index) != theirs.get(index):
            raise DifferentTokenizers(
                f"student and teacher have different tokenizers: id {index} is {ours.get(index)!r} to "
                f"{student.name_or_path} and {theirs.get(index)!r} to {teacher.name_or_path}"
            )
