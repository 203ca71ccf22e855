import math
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_models import END, make_tokenizer, own_token_logprobs, read_jsonl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from opdkern.rollout import Rollout, Trace
from opdkern.tasks.prompts import Prompt
from opdkern.train import load_recipe
from opdkern.train.folder import RunFolder
from opdkern.train.monitor import Monitor, alarms
from opdkern.train.monitor.diagnostics import diagnose
from opdkern.train.monitor.tokens import pieces, token_rows

PROMPT = Prompt([{"role": "user", "content": "why"}])


def trace(*advantages, stopped=True, grade=None):
    rollout = Rollout(PROMPT, (*[5] * (len(advantages) - 1), END), stopped, grade=grade)
    return Trace(rollout, {"raw_advantages": torch.tensor(advantages, dtype=torch.float64)})


@pytest.fixture
def config(recipe):
    return lambda **overrides: load_recipe(recipe, **overrides)


@pytest.fixture
def alarm_at_step_two(monkeypatch):
    monkeypatch.setitem(alarms.ALARMS, "test", lambda history: "Look." if len(history) >= 2 else None)


@pytest.fixture
def wandb(monkeypatch):
    """Stands in for the package, so that nothing can reach a server."""
    module = MagicMock(__spec__=ModuleSpec("wandb", None), Error=LookupError)
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def test_diagnostics_match_a_count_by_hand():
    traces = [
        trace(1, 3, grade=1),
        trace(0, grade=1),
        trace(-12, 0, 0, 0, stopped=False, grade=0),
        trace(-2, -2, 1, grade=0),
        trace(4, -4),
    ]
    assert diagnose(traces, (-10, 3.5)) == pytest.approx(
        {
            "responses": 5,
            "response_length_median": 2,
            "accuracy": 0.5,
            "advantage/response_mean": (2 + 0 - 3 - 1 + 0) / 5,
            "advantage/beyond_bounds": 2 / 12,
            "advantage/stop": (3 + 0 + 1 - 4) / 4,
            "advantage/dilution": (2 + 6 + 3 - 8) / 4,
            "informativeness": 1 - -2,
            "informativeness_se": math.sqrt(2 / 2 + 2 / 2),
            "informativeness/right": 2,
            "informativeness/wrong": 2,
        }
    )


def test_undefined_diagnostics_are_left_out():
    found = diagnose([trace(-1, stopped=False, grade=1), trace(math.nan, -math.inf, grade=0)], (-10, 10))
    assert (found["advantage/response_mean"], found["informativeness/wrong"]) == (-1, 0)
    assert not found.keys() & {"advantage/stop", "advantage/dilution", "informativeness", "informativeness_se"}
    assert diagnose([], (-10, 10)) == {}


@pytest.mark.parametrize("loss", [{}, {"kind": "sampled", "regulation": "clip", "bounds": [-1, 1]}], ids=str)
def test_a_run_records_the_models_own_log_ratio(make_trainer, loss):
    settings = {"steps": 1, "loss": loss, "device": "cpu", "eval.prompts": 0}
    trainer, untrained = make_trainer(**settings), make_trainer(**settings).pair
    trainer.monitor.record(1, trainer.step(1), trainer.traces)
    folder, rollouts = trainer.folder.path, [found.rollout for found in trainer.traces]
    ratios = [
        own_token_logprobs(untrained.teacher.module, r) - own_token_logprobs(untrained.student.module, r)
        for r in rollouts
    ]
    (metrics,), rows = read_jsonl(folder / "metrics.jsonl"), read_jsonl(folder / "tokens.jsonl")
    assert metrics["advantage/response_mean"] == pytest.approx(sum(a.mean().item() for a in ratios) / 16, abs=1e-4)
    if loss:
        assert metrics["advantage/beyond_bounds"] == pytest.approx(metrics["advantage_clip_fraction"])
    assert len(rows) == 4
    for row, pick in ((rows[0], max), (rows[-1], min)):
        rollout, ratio = pick(zip(rollouts, ratios, strict=True), key=lambda pair: pair[1].mean())
        assert row["pieces"] == untrained.tokenizer.convert_ids_to_tokens(list(rollout.response))
        assert row["advantages"] == pytest.approx(ratio.tolist(), abs=2e-4)


def test_a_policy_gradient_is_recorded_by_its_own_advantages():
    rollout = trace(0, 0).rollout.with_notes(advantages=torch.tensor([0.5, math.nan]))
    (row,) = token_rows([Trace(rollout, {})], 4, make_tokenizer(chat=True))
    assert (row["signal"], row["advantages"]) == ("reward", [0.5, None])


def byte_tokenizer(style):
    """Knows single bytes only, in the manner of GPT-2 or of Llama 2."""
    if style == "level":
        backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        backend = Tokenizer(models.BPE({f"<0x{i:02X}>": i for i in range(256)} | {"▁": 256}, [], byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("style", ["level", "fallback"])
def test_a_character_split_over_tokens_goes_to_its_last(style):
    tokenizer = byte_tokenizer(style)
    ids = tokenizer.encode("é 猫🙂 .")
    assert pieces(ids, tokenizer)[-12:] == ["", "é", " ", "", "", "猫", "", "", "", "🙂", " ", "."]
    broken = pieces(tokenizer.encode("猫")[-1:] * 100, tokenizer)
    assert (len(broken), "".join(broken)) == (100, "\ufffd" * 100)


@pytest.mark.parametrize(
    ("overrides", "recorded"),
    [({}, [1, *range(5, 96, 5), 98]), ({"monitor.every": 40}, [1, 40, 80, 98]), ({"monitor.responses": 0}, [])],
)
def test_token_records_are_bounded(config, overrides, recorded):
    settings = config(steps=98, **{"monitor.responses": 2} | overrides)
    folder = RunFolder(settings)
    monitor = Monitor(settings, folder, make_tokenizer(chat=True))
    for step in range(1, 99):
        monitor.record(step, {}, [trace(1), trace(2), trace(3)])
    rows = read_jsonl(folder.path / "tokens.jsonl") if recorded else list(folder.path.glob("tokens*"))
    assert [row["step"] for row in rows] == sorted(recorded * 2)


@pytest.mark.usefixtures("alarm_at_step_two")
def test_a_resumed_monitor_remembers_its_history_and_alarms(config):
    settings = config()
    folder = RunFolder(settings)
    for step in range(4):
        monitor = Monitor(settings, folder, make_tokenizer(chat=True))
        monitor.record(step, {"loss": math.nan}, [trace(1)] if step else [])
    assert monitor.alarms == ["Alarm at step 2, test. Look."]
    assert len(read_jsonl(folder.path / "alarms.jsonl")) == 1


@pytest.mark.usefixtures("alarm_at_step_two")
def test_tensorboard_gets_every_metric_and_forgets_steps_that_are_redone(make_trainer):
    trainer = make_trainer(steps=3, monitor={"tensorboard": True})
    folder = trainer.run().folder

    def events():
        return EventAccumulator(str(folder / "tensorboard")).Reload()

    rows, found = read_jsonl(folder / "metrics.jsonl"), events()
    for name in {name for row in rows for name in row} - {"step"}:
        logged = {event.step: event.value for event in found.Scalars(name)}
        assert logged == pytest.approx({row["step"]: row[name] for row in rows if name in row})
    assert [event.step for event in found.Tensors("alarms/test/text_summary")] == [2]

    log = folder / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:2]))
    resumed = Monitor(trainer.config, trainer.folder, None)
    resumed.record(2, {"loss": 7.0}, [])
    resumed.close()
    assert {e.step: e.value for e in events().Scalars("loss")} == pytest.approx({1: rows[1]["loss"], 2: 7})


@pytest.mark.usefixtures("alarm_at_step_two")
def test_wandb_gets_the_history_and_alarms_but_no_free_form_settings(config, wandb):
    settings = config(**{"monitor.wandb": "team/project", "prompts.template_options": {"key": "secret"}})
    folder = RunFolder(settings)
    folder.log_metrics(1, {"loss": 1.0, "responses": 1, "grad_norm": math.nan})
    monitor = Monitor(settings, folder, make_tokenizer(chat=True))
    monitor.record(2, {"loss": 2.0}, [trace(1)])
    monitor.close()

    given, run = wandb.init.call_args.kwargs, wandb.init.return_value
    assert (given["entity"], given["project"], given["config"]["optimizer.lr"]) == ("team", "project", 0.005)
    assert "secret" not in str(given)
    earlier, latest = run.log.call_args_list
    assert (earlier.kwargs["step"], *earlier.args) == (1, {"loss": 1, "responses": 1})
    assert (latest.kwargs["step"], latest.args[0]["loss"], latest.args[0]["advantage/stop"]) == (2, 2, 1)
    assert run.alert.call_args.kwargs["text"] == "Step 2: Look."
    run.finish.assert_called_once_with(exit_code=0)


def test_a_failed_wandb_login_comes_before_any_weights(make_trainer, no_weights, wandb):
    wandb.setup.return_value.settings.mode = "online"
    wandb.login.side_effect = wandb.Error("No API key configured")
    with pytest.raises(ValueError, match=r"monitor\.wandb: No API key"):
        make_trainer(monitor={"wandb": "project"})


@pytest.mark.parametrize(("name", "value"), [("tensorboard", True), ("wandb", "project")])
def test_a_missing_tracker_names_its_extra(make_trainer, no_weights, monkeypatch, name, value):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ValueError, match=rf"pip install 'opdkern\[{name}\]'"):
        make_trainer(monitor={name: value})


def test_settings_that_cannot_work_are_refused(config):
    with pytest.raises(ValueError, match=r"no effect when monitor\.responses is 0"):
        config(monitor={"every": 2, "responses": 0})
    with pytest.raises(ValueError, match="PROJECT or ENTITY/PROJECT"):
        replace(config().monitor, wandb="a/b/c")
