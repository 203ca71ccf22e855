"""A frozen sentence encoder, read from the files of a sentence-transformers model."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from opdkern.rollout import ranks

_MAX_TOKENS = 4096
_BATCH_TOKENS = 16384
_POOLINGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_cls_token": "cls",
}


class SentenceEncoder:
    """Construction checks the model's files and reads no weights; `load` does."""

    def __init__(self, name: str) -> None:
        self.name = os.path.expanduser(name)
        config = self._pretrained(transformers.AutoConfig)
        self.tokenizer = self._pretrained(transformers.AutoTokenizer, truncation_side="right")
        self.pooling = self._pooling()
        limits = (
            getattr(config, "max_position_embeddings", None),
            self.tokenizer.model_max_length,
            (self._read("sentence_bert_config.json") or {}).get("max_seq_length"),
        )
        self.max_tokens = min(filter(None, (_MAX_TOKENS, *limits)))

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        module = self._pretrained(transformers.AutoModel, dtype=dtype, use_safetensors=True)
        module.config.use_cache = False
        self.module = module.to(device).eval().requires_grad_(False)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors in fp32, [texts, width]. A text without tokens gets zeros."""
        collapsed = [" ".join(text.split()) for text in texts]
        row_of = {text: row for row, text in enumerate(dict.fromkeys(collapsed))}
        encode = partial(self.tokenizer.encode, truncation=True, max_length=self.max_tokens)
        ids: list[list[int]] = [encode(text) if text else [] for text in row_of]
        vectors = torch.zeros(len(ids), self.module.config.hidden_size, device=self.module.device)
        waiting = sorted((row for row in row_of.values() if ids[row]), key=lambda row: -len(ids[row]))
        batches = []
        while waiting:
            batches.append(waiting[: _BATCH_TOKENS // len(ids[waiting[0]])])
            del waiting[: len(batches[-1])]
        found = ranks.spread(lambda share: [self._embed([ids[row] for row in rows]).cpu() for rows in share], batches)
        for rows, embedded in zip(batches, found, strict=True):
            vectors[rows] = embedded.to(vectors.device)
        return vectors[[row_of[text] for text in collapsed]]

    def _embed(self, ids: list[list[int]]) -> Tensor:
        padded = pad_sequence([torch.tensor(row) for row in ids], True, -1).to(self.module.device)
        mask = padded >= 0
        states = self.module(input_ids=padded.clamp(min=0), attention_mask=mask).last_hidden_state.float()
        if self.pooling == "mean":
            pooled = (states * mask[..., None]).sum(1)
        else:
            pooled = states[range(len(ids)), mask.sum(1) - 1 if self.pooling == "lasttoken" else 0]
        return torch.nn.functional.normalize(pooled, dim=1)

    def _pooling(self) -> str:
        paths = {part["type"].rpartition(".")[2]: part["path"] for part in self._read("modules.json") or []}
        if paths.keys() - {"Normalize"} != {"Transformer", "Pooling"}:
            raise ValueError(
                f"encoder {self.name!r} must be a sentence-transformers model whose modules.json lists a Transformer, "
                f"a Pooling and at most a Normalize; found {list(paths)}"
            )
        config = self._read(f"{paths['Pooling']}/config.json") or {}
        flags = [_POOLINGS.get(key, key) for key, on in config.items() if key.startswith("pooling_mode_") and on]
        modes = [config["pooling_mode"]] if "pooling_mode" in config else flags
        if len(modes) != 1 or modes[0] not in _POOLINGS.values():
            raise ValueError(f"encoder {self.name!r} pools by {modes}; it must be one of {list(_POOLINGS.values())}")
        return modes[0]

    def _read(self, filename: str) -> Any:
        """One of the model's JSON files, or None if it has no such file."""
        try:
            with open(str(transformers.utils.cached_file(self.name, filename)), encoding="utf-8") as file:
                return json.load(file)
        except OSError:
            return None

    def _pretrained(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.name, trust_remote_code=False, **options)
        except Exception as error:  # the Hub client, tokenizers and safetensors each raise their own
            raise ValueError(f"encoder {self.name!r} cannot be loaded: {error}") from error
