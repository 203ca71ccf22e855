"""A word-level model, an encoder and a game that are small enough for AlignOPSD's tests. Workers import this too."""

import json

from opdkern.tasks.environments import Environment, Observation

SIDES = ("left", "right")
WORDS = [
    "<eos>",
    "<end>",
    "<user>",
    "<bot>",
    "<think>",
    "</think>",
    "<action>",
    "</action>",
    *SIDES,
    "see",
    "hint",
    "?",
]


class Corridor(Environment):
    """Any action moves on. An episode is won if most of its actions go left."""

    notes = {"general": "hint hint"}  # noqa: RUF012
    success_reward = 1.0

    def __init__(self, broken: list | None = None, opening: str = "see"):
        self.broken, self.opening = broken or [], opening

    def tasks(self, split):
        return [f"{n} {side}" for n in ((5, 6) if split == "train" else (2,)) for side in SIDES]

    def category(self, task):
        return task.split()[1]

    def reset(self, task):
        self.task, self.moves = task, []
        return Observation(f"{self.opening} {self.category(task)}")

    def step(self, action):
        if self.task in self.broken:
            raise KeyError("the floor gave way")
        self.moves.append(action)
        done = len(self.moves) == int(self.task.split()[0])
        won = done and 2 * self.moves.count("left") > len(self.moves)
        return Observation(f"see {self.category(self.task)}", done=done, score=float(won))

    def message(self, past, now):
        return now.text

    def demonstrate(self, error_rate, rng):
        return f"<think>{rng.choice(SIDES)}</think><action>{rng.choice(SIDES)}</action>"


def save_encoder(folder, family, pooling, tokenizer):
    import torch
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    extra = {"head_dim": 8, "num_key_value_heads": 2} if family == "qwen3" else {}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes, **extra)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    parts = {"Transformer": "", "Pooling": "1_Pooling"}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in parts.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return str(folder)
