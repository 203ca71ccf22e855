import re
from pathlib import Path

import pytest

from opdkern.tasks.prompts import read_prompts
from opdkern.train import Config, LossConfig, load_recipe
from opdkern.train.recipe import SETTINGS, SHIPPED, dump_recipe

REQUIRED = "student: s\nteacher: t\ndata: d.txt\n"


@pytest.fixture
def load(tmp_path):
    def load(text, **overrides):
        (tmp_path / "mine.yaml").write_text(REQUIRED + text, encoding="utf-8-sig")
        return load_recipe(tmp_path / "mine.yaml", **overrides)

    return load


@pytest.mark.parametrize("text", ["1e-4", "1E-4", "1.0e-4", ".1e-3", "0.0001"])
def test_exponents_are_numbers(load, text):
    assert load(f"optimizer:\n  lr: {text}").optimizer.lr == 1e-4


def test_an_override_keeps_the_rest_of_its_section(load):
    config = load("sampling: {max_tokens: 7, temperature: 2}", sampling={"max_tokens": 9}, **{"loss.kind": "jsd"})
    assert (config.sampling.max_tokens, config.sampling.temperature, config.loss.kind) == (9, 2.0, "jsd")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes: 3", "unknown setting stpes; did you mean steps?"),
        ("lr: 1e-4", "unknown setting lr; did you mean optimizer.lr?"),
        ("optimiser: {lr: 1}", "unknown setting optimiser; did you mean optimizer?"),
        ("loss: {knd: jsd}", "unknown setting loss.knd; did you mean loss.kind?"),
        ("loss: jsd", "loss is a group of settings such as loss.kind, got 'jsd'"),
        ("loss: {kind: reverse-kl}", "got 'reverse-kl'; did you mean reverse_kl?"),
        ("steps: 2.5", "steps must be a whole number, got 2.5"),
        ("steps: yes", "steps must be a whole number, got True"),
        ("steps: 0", "steps must be above 0, got 0"),
        ("seed: -1", "seed must be at least 0, got -1"),
        ("optimizer: {lr: .nan}", "optimizer.lr must be a number, got nan"),
        ("optimizer: {betas: [0.9]}", "optimizer.betas must be a pair of numbers, got [0.9]"),
        ("optimizer: {betas: [0.9, 1]}", "below 1, got [0.9, 1.0]"),
        ("steps: 1\nsteps: 2", "line 5: steps is set twice"),
        ("loss: {kind: jsd}\nloss.kind: sampled", "loss.kind is set twice"),
        ("steps: [1", "mine.yaml, line 4"),
        ("steps: !!python/name:os.getcwd ''", "could not determine a constructor"),
        ("loss: {regulation: clip}", "loss.regulation is 'clip', but it acts only when loss.kind is sampled"),
        ("loss: {kind: sampled, bounds: [-1, 1]}", "acts only when loss.regulation is clip"),
        ("loss: {kind: sampled, top_k: 5}", "loss.top_k is 5"),
        ("loss: {beta: 0.5}", "acts only when loss.kind is jsd"),
        ("loss: {kind: jsd, beta: 1}", "loss.beta must be below 1, got 1.0"),
        ("loss: {kind: sampled, regulation: clip, bounds: [1, 2]}", "low < 0 < high, got [1.0, 2.0]"),
        ("loss: {kind: jsd, approximate: true}", "loss.approximate acts only when loss.kind is reverse_kl"),
        ("loss:\n\tkind: jsd", "indent with spaces, not tabs"),
        ("steps:\xa03\nseed: 1", "line 4 holds a no-break space"),
        ("extends: mine.yaml", "mine.yaml extends itself"),
        ("extends: opd_demo", "did you mean opd-demo?"),
        ("reward: {weight: 1}", "reward.weight is 1.0, but it has no effect when grader.kind is not set"),
        ("reward: {weight: 1}\ngrader: {kind: exact}", "set samples_per_prompt to 2 or more"),
        ("method: grpo", "teacher is 't', but it has no effect when method is grpo"),
        ("grader: {kind: function}", "grader.function must name one"),
        ("grader: {kind: exact}\ncoach: {model: m}", "coach.model is 'm', but it has no effect"),
        ("eval: {samples: 4, temperature: 0}", "all 4 of eval.samples would be the same"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(text)


def test_configs_made_in_python_are_checked_too():
    with pytest.raises(ValueError, match=r"loss\.temperature must be above 0, got 0"):
        LossConfig(temperature=0)
    with pytest.raises(ValueError, match="loss must be a LossConfig, got 'jsd'"):
        Config(student="s", teacher="t", data="d", loss="jsd")


def test_data_is_found_beside_the_recipe(load, tmp_path):
    (tmp_path / "d.txt").write_text("hello")
    assert load("").data == str(tmp_path / "d.txt")


def test_a_dumped_config_loads_as_it_was(load, tmp_path):
    config = load("loss: {kind: sampled, regulation: clip, bounds: [-2, 1]}\noptimizer: {lr: 1e-6}")
    (tmp_path / "again.yaml").write_text(dump_recipe(config))
    assert load_recipe(tmp_path / "again.yaml") == config


def test_the_demo_holds_its_evaluation_prompts_apart():
    config = load_recipe("opd-demo")
    training, held_out = ({p.messages[0]["content"] for p in read_prompts(f)} for f in (config.data, config.eval.data))
    assert training.isdisjoint(held_out)


def test_the_general_recipe_needs_only_data():
    with pytest.raises(ValueError, match=r"data is required.*--data"):
        load_recipe("opd")
    assert load_recipe("opd", data="mine.jsonl").name == "opd"


def test_the_manual_lists_exactly_the_settings():
    pages = [path.read_text(encoding="utf-8") for path in (Path(__file__).parents[2] / "docs").glob("*.md")]
    tables = "".join(page.split("\n## Settings\n")[1].split("\n## ")[0] for page in pages if "\n## Settings\n" in page)
    assert sorted(re.findall(r"^\| `([\w.]+)` \|", tables, flags=re.MULTILINE)) == sorted(SETTINGS)


def test_a_setting_of_another_method_is_refused():
    with pytest.raises(ValueError, match=r"policy\.kl_coef is 0\.1, but it has no effect when method is opd"):
        load_recipe("opd-demo", policy={"kl_coef": 0.1})


def test_a_recipe_extends_another_whose_files_stay_its_own(load, tmp_path):
    (base := tmp_path / "base").mkdir()
    (base / "held.txt").touch()
    (base / "g.py").touch()
    (base / "b.yaml").write_text(
        "extends: opd-demo\nsteps: 3\neval: {data: held.txt}\ngrader: {kind: function, function: 'g.py:f'}"
    )
    config = load("extends: base/b.yaml\nsampling: {max_tokens: 5}")
    assert (config.name, config.steps, config.sampling.max_tokens, config.sampling.temperature) == ("mine", 3, 5, 0.7)
    assert (config.eval.data, config.grader.function) == (str(base / "held.txt"), f"{base / 'g.py'}:f")


def test_the_papers_recipes():
    opd, grpo = load_recipe("opd-paper", loss={"regulation": "clip"}), load_recipe("grpo-paper")
    assert [(c.method, c.batch_size, c.samples_per_prompt) for c in (opd, grpo)] == [("opd", 128, 1), ("grpo", 128, 8)]
    samples = {"math500": 1, "minerva": 1} | dict.fromkeys(["amc23", "aime24", "aime25", "aime26", "hmmt25"], 32)
    configs = {name: load_recipe(SHIPPED[name], student="s", teacher="t", data="d") for name in samples}
    assert {name: config.eval.samples for name, config in configs.items()} == samples
    assert len({config.eval.data for config in configs.values()}) == 7
