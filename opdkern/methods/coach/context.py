"""Build the teacher's prompt: the student's, with a context that the student never sees."""

from dataclasses import dataclass
from string import Template

from opdkern.tasks.encoding import PromptEncoder
from opdkern.tasks.guidance import Context
from opdkern.tasks.prompts import Message


@dataclass(frozen=True)
class TeacherPrompts:
    encoder: PromptEncoder
    template: Template | None  # wraps the last message; None puts the text in the system message
    max_context_tokens: int
    max_sequence_tokens: int | None  # the models' context length

    def __call__(self, messages: list[Message], context: Context, response_tokens: int) -> tuple[tuple[int, ...], str]:
        """The ids, and the context's text as far as it was used. No ids if there is no room for any of it.

        Text loses its end to fit. The task, and a context of whole messages, are never cut.
        """
        if not isinstance(context, str):
            ids = self.encoder(_joined(context, messages))
            return (ids if self._excess(ids, response_tokens) <= 0 else ()), ""
        tokens = self.encoder.text(context)
        keep = min(len(tokens), self.max_context_tokens)
        while keep > 0:
            text = context if keep == len(tokens) else self._decode(tokens[:keep])
            ids = self.encoder(self._with_text(messages, text))
            if (excess := self._excess(ids, response_tokens)) <= 0:
                return ids, text
            keep -= excess
        return (), ""

    def _with_text(self, messages: list[Message], text: str) -> list[Message]:
        if self.template is None:
            return _joined([{"role": "system", "content": text}], messages)
        *earlier, last = messages
        return [*earlier, last | {"content": self.template.substitute(context=text, prompt=last["content"])}]

    def _excess(self, ids: tuple[int, ...], response_tokens: int) -> int:
        return len(ids) + response_tokens - self.max_sequence_tokens if self.max_sequence_tokens else 0

    def _decode(self, tokens: tuple[int, ...]) -> str:
        return str(self.encoder.tokenizer.decode(list(tokens))).rstrip("\ufffd")  # the cut may split a character


def _joined(context: list[Message], messages: list[Message]) -> list[Message]:
    """The context's turns before the prompt's, under one system message, since many templates allow no second."""
    both = [*context, *messages]
    system = "\n\n".join(message["content"] for message in both if message["role"] == "system")
    turns = [message for message in both if message["role"] != "system"]
    return [{"role": "system", "content": system}, *turns] if system else turns
