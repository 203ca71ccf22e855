"""Training steps of each method on random Qwen3-shaped models: their time, and their peak memory beside the plan."""

import argparse
import multiprocessing
import string
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from benchmarks.memory import CudaMeter, ResidentMeter, hold_in_memory
from opdkern.rollout import Rollout
from opdkern.tasks.prompts import Prompt
from opdkern.train import Trainer, load_recipe
from opdkern.train.hardware import choose_device
from opdkern.train.plan import plan_memory

# Width, feed-forward width, layers, heads, key-value heads, width of a head and vocabulary.
SHAPES = {
    "tiny": (32, 64, 2, 2, 1, 16, 512),
    "135M": (576, 1536, 30, 9, 3, 64, 49152),
    "0.6B": (1024, 3072, 28, 16, 8, 128, 151936),
    "1.7B": (2048, 6144, 28, 16, 8, 128, 151936),
    "4B": (2560, 9728, 36, 32, 8, 128, 151936),
}
# The model of most cases, and then the student, the teacher and the tokens of the long one.
SIZES = {
    "tiny": ("tiny", "tiny", "tiny", 128),
    "cpu": ("135M", "135M", "135M", 2048),
    "gpu": ("0.6B", "1.7B", "4B", 16384),
}
PROMPT_TOKENS = 32
_RECIPE = "{data: prompts.txt, batch_size: 16, micro_batch_tokens: 512, sampling.max_tokens: 32, eval.prompts: 0}"
_GAME = {"name": "benchmarks.lottery:Lottery", "workers": 1, "options": {"max_length": 3, "mistakes": 1}}
CASES: dict[str, dict[str, Any]] = {
    "opd": {},
    "opd-lora": {"lora.rank": 16},
    "opd-long": {"batch_size": 1, "memory.activation_checkpointing": True},
    "coach": {"method": "coach", "teacher": None, "feedback.kind": "rubrics", "loss.top_k": 256},
    "align": {"method": "align", "teacher": None, "data": None, "environment": _GAME, "batch_size": 2}
    | {"samples_per_prompt": 4, "credit.allocation": "token", "matching.alpha_max": 0, "prompts.max_tokens": 512},
}


def save_random_model(folder: Path, shape: str, seed: int, device: torch.device) -> str:
    path = folder / f"{shape}-{seed}"
    if not path.exists():
        names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
        sizes: dict[str, Any] = dict(zip([*names.split(), "vocab_size"], SHAPES[shape], strict=True))
        config = transformers.Qwen3Config(**sizes, tie_word_embeddings=True, max_position_embeddings=32768)
        torch.manual_seed(seed)
        with device:
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
        # A token a character, and no stop token, so that every response reaches its limit.
        tokens = [*string.printable, *(f"<{index}>" for index in range(len(string.printable), config.vocab_size))]
        backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
        backend.decoder = decoders.Fuse()
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(path)
    return str(path)


class RandomTokens:
    """Stands in for the sampler where decoding one long response would take minutes."""

    def __init__(self, length: int, vocab: int) -> None:
        self.length, self.vocab = length, vocab

    def sample(self, prompts: Sequence[Prompt], seed: int) -> list[Rollout]:
        return [Rollout(prompt, tuple(torch.randint(self.vocab, (self.length,)).tolist()), False) for prompt in prompts]


def measure(recipe: Path, case: str, settings: dict[str, Any]) -> str:
    """Runs in a process of its own. The second step is timed, since the first compiles and makes AdamW's state."""
    config = load_recipe(recipe, **settings)
    planned = plan_memory(config).peak
    meter = CudaMeter() if choose_device(config.device).type == "cuda" else ResidentMeter()
    trainer = Trainer(config)
    for model in filter(None, (trainer.pair.student, trainer.pair.teacher)):
        hold_in_memory(model.root)  # type: ignore[union-attr]
    if case == "opd-long":
        trainer.experiment.sampler = RandomTokens(config.sampling.max_tokens, trainer.pair.student.vocab_size)
    try:
        trainer.experiment.start(trainer.folder)
        trainer.step(1)
        started = time.perf_counter()
        metrics = trainer.step(2)
    finally:
        trainer.experiment.close()
    if metrics["skipped_steps"] or not metrics["grad_norm"] > 0:
        raise RuntimeError(f"{case} has a gradient norm of {metrics['grad_norm']}")
    seconds, peak = time.perf_counter() - started, meter.peak()
    return f"| {case} | {seconds:.1f} | {peak / 2**30:.2f} | {planned / 2**30:.2f} | {planned / peak - 1:+.0%} |"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="gpu" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args(argv)
    usual, student, teacher, long = SIZES[args.size]
    device, failed = choose_device("auto"), False
    print("| Case | Seconds a step | Peak GiB | Planned GiB | Plan's error |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="opdkern-training-") as name:
        folder = Path(name)
        (folder / "prompts.txt").write_text("\n".join(letter * PROMPT_TOKENS for letter in string.ascii_letters))
        (recipe := folder / "steps.yaml").write_text(_RECIPE)
        for case in args.cases:
            shapes = (student, teacher) if case == "opd-long" else (usual, usual)
            pair = [save_random_model(folder, shape, seed, device) for seed, shape in enumerate(shapes)]
            settings = {"student": pair[0], "teacher": pair[1], "output": str(folder / case)} | CASES[case]
            settings |= {"sampling.max_tokens": long - PROMPT_TOKENS} if case == "opd-long" else {}
            torch.cuda.empty_cache()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    print(process.submit(measure, recipe, case, settings).result(), flush=True)
                except Exception as error:
                    failed = True
                    print(f"| {case} | FAILED: {error!r} | | | |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
