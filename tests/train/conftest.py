import itertools
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from align_fixtures import WORDS, save_encoder
from tiny_models import BOT, END, EOS, TEMPLATE, TOKENS, USER, VOCAB, make_module, make_tokenizer, save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from opdkern.train import Trainer, load_recipe


def fit(module, make_rows):
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-2)
    for _ in range(60):
        ids = make_rows()
        module(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return module


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A chat teacher that answers `ok<end>`, a base model that rambles until `<eos>`, and a random chat model."""
    root = tmp_path_factory.mktemp("models")

    def chat():
        answer = torch.tensor([END, BOT, TOKENS.index("o"), TOKENS.index("k"), END]).expand(16, -1)
        return torch.cat([torch.full((16, 1), USER), torch.randint(4, VOCAB, (16, 3)), answer], dim=1)

    def text():
        return torch.randint(4, VOCAB, (16, 16)).masked_fill(torch.rand(16, 16) < 0.04, EOS)

    teacher = fit(make_module(seed=1, hidden_size=48, tie_word_embeddings=True), chat)
    base = fit(make_module(seed=2, eos_token_id=EOS, pad_token_id=None), text)
    return {
        "teacher": save(root / "teacher", teacher, make_tokenizer(chat=True)),
        "base": save(root / "base", base, make_tokenizer(chat=False)),
        "student": save(root / "student", make_module(seed=3, initializer_range=0.05), make_tokenizer(chat=True)),
    }


@pytest.fixture
def recipe(folders, tmp_path, monkeypatch):
    """A recipe file in a fresh working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("\n".join(map("".join, itertools.product("cdef", repeat=3))))
    settings = {
        "student": folders["student"],
        "teacher": folders["teacher"],
        "data": "prompts.txt",
        "steps": 2,
        "batch_size": 16,
        "precision": "fp32",
        "sampling": {"max_tokens": 6},
        "optimizer": {"lr": 0.005},
    }
    path = tmp_path / "tiny.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path


@pytest.fixture
def make_trainer(recipe):
    return lambda **overrides: Trainer(load_recipe(recipe, **overrides))


@pytest.fixture
def no_weights(folders, monkeypatch):
    """Fails the test if any model's weights are loaded."""
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded")
    )


@pytest.fixture(scope="session")
def small_models(tmp_path_factory):
    """A random student whose tags are single tokens, and an encoder."""
    root = tmp_path_factory.mktemp("align")
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    backend.add_special_tokens(WORDS[:4])
    backend.add_tokens(WORDS[4:8])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE
    )
    student = save(root / "student", make_module(initializer_range=0.05, num_hidden_layers=1), tokenizer)
    return student, save_encoder(root / "encoder", "bert", {"pooling_mode": "mean"}, tokenizer)


@pytest.fixture
def align_recipe(small_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    settings = {
        "method": "align",
        "student": small_models[0],
        "environment": {"name": "align_fixtures:Corridor", "workers": 1},
        "steps": 1,
        "batch_size": 4,
        "samples_per_prompt": 4,
        "precision": "fp32",
        "sampling": {"max_tokens": 8},
        "optimizer": {"lr": 0.003},
    }
    (tmp_path / "align.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "align.yaml"
