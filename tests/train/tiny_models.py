"""Tokenizers and models small enough to build in a test."""

import json
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from opdkern.rollout import LanguageModel, Rollout
from opdkern.tasks.prompts import Prompt

CPU = torch.device("cpu")
EOS, END, USER, BOT = range(4)
TOKENS = ["<eos>", "<end>", "<user>", "<bot>", *string.ascii_lowercase, " ", "ab"]
VOCAB = len(TOKENS)
TEMPLATE = (
    "{% for m in messages %}{{ ('<bot>' if m.role == 'assistant' else '<user>') + m.content + '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}<bot>{{ lead }}{% endif %}"
)
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "qwen2": {},
    "qwen3_moe": {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "olmo2": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None, "sliding_window": 4},
    "granite": {"logits_scaling": 4.0},
    "phi": {},  # a bias on the head
    "gpt2": {},  # learned positions, and dropout
}


def make_tokenizer(*, chat: bool, tokens=TOKENS):
    """One token a letter, and `ab`, so that the ids of `a`, `b` do not survive decoding and encoding."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("a", "b")]))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(TOKENS[:4])
    stop = "<end>" if chat else "<eos>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=stop, pad_token=stop, chat_template=TEMPLATE if chat else None
    )


def make_module(family="llama", seed=0, **overrides):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,  # far enough from uniform for errors to show
    }
    ids = {"bos_token_id": None, "eos_token_id": END, "pad_token_id": END}
    config = transformers.AutoConfig.for_model(family, **sizes | ids | FAMILIES.get(family, {}) | overrides)
    torch.manual_seed(seed)
    module = transformers.AutoModelForCausalLM.from_config(config)
    if (bias := module.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return module


def make_model(family="llama", seed=0, dtype=torch.float32, **overrides):
    return LanguageModel(make_module(family, seed, **overrides), VOCAB, dtype)


def save(folder: Path, module, tokenizer) -> str:
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_rollouts(shapes=((3, 5), (9, 1), (1, 7), (6, 12), (4, 2))):
    """Rollouts of the given prompt and response lengths. Each prompt holds the stop token, which is also the pad."""
    generator = torch.Generator().manual_seed(0)

    def ids(count):
        return tuple(torch.randint(VOCAB, (count,), generator=generator).tolist())

    return [
        Rollout(
            Prompt([], ids=(END, *ids(p - 1))), (*ids(r - 1), END), notes={"sampler_logprobs": torch.full((r,), -4.0)}
        )
        for p, r in shapes
    ]


def own_logprobs(module, rollout, temperature=1.0):
    """The model's own distribution before each response token, from a plain forward pass of that rollout alone."""
    logits = module(torch.tensor([rollout.prompt.ids + rollout.response], device=module.device)).logits.cpu()
    return (logits[0, len(rollout.prompt.ids) - 1 : -1, :VOCAB].double() / temperature).log_softmax(-1)


def own_token_logprobs(module, rollout, temperature=1.0):
    return own_logprobs(module, rollout, temperature)[range(len(rollout.response)), rollout.response]


def read_jsonl(path: Path):
    return [json.loads(line) for line in path.read_text().splitlines()]
