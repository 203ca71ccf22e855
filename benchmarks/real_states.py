"""Final hidden states of two real models, on text that the student samples."""

import itertools
import os
from pathlib import Path
from typing import Any

import torch

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_NEW_TOKENS = 96
REQUESTS = (
    "Explain {} to a curious teenager.",
    "Write a short story that involves {}.",
    "List three common mistakes about {}, and correct each.",
    "Write a small Python program related to {}.",
)
TOPICS = (
    "ocean tides",
    "compound interest",
    "the printing press",
    "prime numbers",
    "sourdough bread",
    "bird migration",
    "chess openings",
    "solar panels",
)


def cached_real_states() -> Path:
    """Return the file that holds the states, making it on first use."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "opdkern" / "smollm2-135m-360m-states.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        torch.save(_sample_states(), unfinished)
        unfinished.replace(path)
    return path


@torch.no_grad()
def _sample_states() -> dict[str, torch.Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from opdkern.train.hardware import choose_dtype

    tokenizer = AutoTokenizer.from_pretrained(STUDENT, padding_side="left")
    dtype = choose_dtype("auto", torch.device("cpu"))
    student, teacher = (AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for name in (STUDENT, TEACHER))
    chats = [[{"role": "user", "content": text.format(topic)}] for topic, text in itertools.product(TOPICS, REQUESTS)]
    prompts: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    ids = student.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=MAX_NEW_TOKENS)

    start = prompts["input_ids"].shape[1]
    responses = ids[:, start:]
    is_end = (responses == tokenizer.eos_token_id).long()
    live = is_end.cumsum(-1) - is_end == 0
    attention = torch.cat([prompts["attention_mask"], live], -1)
    positions = (attention.cumsum(-1) - 1).clamp(min=0)

    states = {"tokens": responses[live]}
    for prefix, model in (("", student), ("teacher_", teacher)):
        hidden = model.base_model(ids, attention_mask=attention, position_ids=positions).last_hidden_state
        states[f"{prefix}hidden"] = hidden[:, start - 1 : -1][live].bfloat16()
        states[f"{prefix}weight"] = model.get_output_embeddings().weight.detach().bfloat16()
    return states
