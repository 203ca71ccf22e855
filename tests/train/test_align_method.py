import random
from dataclasses import replace

import pytest
import torch
from recorded import load_cases
from tiny_models import CPU, VOCAB, make_model, make_tokenizer, own_logprobs, own_token_logprobs
from torch.testing import assert_close

from opdkern.methods.align.diagnostics import diagnose
from opdkern.methods.align.matching import Matcher, filter_actions, parse_decision
from opdkern.methods.align.method import AlignOPSD
from opdkern.methods.align.supervision import SelfDistillation
from opdkern.methods.align.turns import PlayedTurn, TurnPrompts
from opdkern.methods.policy import PolicyLoss
from opdkern.rollout import Rollout
from opdkern.rollout.scorer import SharedPrefixScorer
from opdkern.tasks.encoding import PromptEncoder
from opdkern.tasks.environments import Episode
from opdkern.tasks.environments.adapters.webshop import same_kind_of_action
from opdkern.tasks.prompts import Prompt
from opdkern.train.update import accumulate

CASES = load_cases("align-opsd.json")["cases"]
TEMPERATURE = 0.8
# For each task, each episode's turns and reward. The second task's rewards are equal.
EPISODES = [[(5, 1.0), (4, 0.0), (1, 0.0), (6, 1.0)], [(3, 1.0), (2, 1.0)]]


def cases(kind):
    chosen = [pytest.param(c["input"], c["expected"], id=c["name"]) for c in CASES if c["kind"] == kind]
    return pytest.mark.parametrize(("given", "expected"), chosen)


@pytest.mark.cases
@cases("parse")
def test_recorded_parses(given, expected):
    assert parse_decision(given["text"])._asdict() == expected


@pytest.mark.cases
@cases("action_filter")
def test_recorded_action_filters(given, expected):
    def rule(pairs):
        return [not given["webshop"] or same_kind_of_action(*pair) for pair in pairs]

    pairs = [(teacher, student) for teacher in given["teacher_actions"] for student in given["student_actions"]]
    similarity = torch.tensor(given["similarity"])
    assert (
        filter_actions(pairs, similarity.flatten(), given["threshold"], rule).view_as(similarity).tolist()
        == expected["keep"]
    )


def embed(texts):
    """A text is an angle."""
    angles = torch.tensor([float(text or 0) for text in texts])
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def make_turns():
    rng = random.Random(1)

    def ids(most):
        return tuple(rng.choices(range(VOCAB), k=rng.randint(1, most)))

    def text():
        thinking = f"<think>{rng.uniform(0, 2)}</think>" if rng.random() < 0.9 else ""
        return f"{thinking}<action>{rng.choice([0, 0.1, 2])}</action>"

    return [
        PlayedTurn(
            (prompt := Prompt([], ids=ids(6))),
            ids(5),
            teacher_prompt=(7, 8, *ids(3), *prompt.ids),
            position=(task, episode, index),
            reward=reward,
            valid=rng.random() < 0.8,
            student_text=text(),
            teacher_text=text(),
        )
        for task, episodes in enumerate(EPISODES)
        for episode, (length, reward) in enumerate(episodes)
        for index in range(length)
    ]


def make_method(model, credit=None, **overrides):
    settings = {
        "scorer": SharedPrefixScorer(model, 16),
        "device": CPU,
        "policy": PolicyLoss(TEMPERATURE, 0.2, 3.0, 0.0, 0.0),
        "advantage_options": {},
        "credit_options": credit,
        "matcher": Matcher(embed, lambda pairs: [True] * len(pairs), 0.8, {"top_k": 2}) if credit else None,
    }
    return AlignOPSD(**settings | overrides)


def advantages_of(method, turns):
    return [rollout.notes["advantages"].double() for rollout in method.annotate(turns)]


def under(model, prompt, turn):
    return own_token_logprobs(model.module, Rollout(Prompt([], ids=prompt), turn.response), TEMPERATURE).detach()


def plain_gap(model, turns, target, rectify):
    student, best = parse_decision(target.student_text), {}
    for source in turns:
        teacher = parse_decision(source.teacher_text)
        sibling = source.position[0] == target.position[0] and source.position[1] != target.position[1]
        if rectify and sibling and teacher.thinking and student.thinking:
            cosine = float(embed([teacher.thinking])[0] @ embed([student.thinking])[0])
            if cosine >= 0.8 and cosine > best.get(source.position[1], (0,))[0]:
                best[source.position[1]] = cosine, source, abs(float(teacher.action) - float(student.action)) < 1
    chosen = [(cosine, source) for cosine, source, same in sorted(best.values(), key=lambda b: -b[0])[:2] if same]
    teacher = under(model, target.teacher_prompt, target)
    if chosen:
        cosines = torch.tensor([cosine for cosine, _ in chosen]).double()
        weights = (cosines / 0.1).softmax(0)
        alpha = 0.8 * weights @ ((cosines - 0.8) / 0.2)
        crossed = torch.stack([under(model, source.teacher_prompt, target) for _, source in chosen])
        teacher = (1 - alpha) * teacher + alpha * (weights @ crossed.exp()).log()
    return teacher - under(model, target.prompt.ids, target)


def plain_advantages(model, turns, spans_of, rectify=True):
    """The method as loops. A soft temperature keeps every density inside its limits, so nothing is projected."""
    result = []
    for task, episodes in enumerate(EPISODES):
        rewards = torch.tensor([reward for _, reward in episodes]).double()
        invalid = torch.tensor([not turn.valid for turn in turns if turn.position[0] == task]).double().mean()
        for episode, advantage in enumerate((rewards - rewards.mean()) / (rewards.std() + 1e-6)):
            own = [turn for turn in turns if turn.position[:2] == (task, episode)]
            tokens = torch.tensor([len(turn.response) for turn in own]).double()
            evidence = advantage.sign() * torch.stack([plain_gap(model, turns, turn, rectify).mean() for turn in own])
            spans = spans_of(turns.index(own[0]), len(own))
            shares = torch.stack([tokens[s].sum().log() + evidence[s].mean() / 2 for s in spans]).softmax(0)
            within = [
                share * (tokens[s].log() + evidence[s] / 2).softmax(0) for s, share in zip(spans, shares, strict=True)
            ]
            for turn, density in zip(own, tokens.sum() * torch.cat(within) / tokens, strict=True):
                value = advantage * (0.5 + 0.5 * density) - 0.1 * (float(not turn.valid) - invalid)
                result.append(value.expand(len(turn.response)))
    return result


@pytest.mark.parametrize(
    ("allocation", "rectify"), [("span", True), ("span", False), ("random", True), ("turn", True), ("turn", False)]
)
def test_advantages_equal_a_plain_computation_in_any_order(allocation, rectify):
    model, turns = make_model(), make_turns()
    method = make_method(model, {"allocation": allocation, "tau_credit": 2.0})
    if not rectify:
        unrectified = replace(method.matcher, options={"alpha_max": 0.0})
        method.matcher = None if allocation == "turn" else unrectified
    got = advantages_of(method, turns[::-1])[::-1]
    spans = method.credit.spans()  # the cuts themselves are held to recorded cases in the ops' tests
    assert (len(spans) > 6) == (allocation != "turn")

    def spans_of(first, count):
        return [slice(s.start - first, s.stop - first) for s in spans if first <= s.start < first + count]

    assert_close(got, plain_advantages(model, turns, spans_of, rectify), rtol=0, atol=1e-4)
    figures = diagnose(method.credit)
    assert figures["credit/conservation_error"] < 1e-5 < 0.02 < figures["credit/weight_std"]
    assert (figures["gap/plain"] != figures["gap/rectified"]) == rectify


def test_token_allocation_also_scores_a_lone_turn():
    model, turns = make_model(), make_turns()
    (lone,) = (turn for turn in turns if turn.position[:2] == (0, 2))
    method = make_method(model, {"allocation": "token", "tau_credit": 4.0}, advantage_options={"invalid_penalty": 0})
    shares = (-plain_gap(model, turns, lone, rectify=True) / 4).softmax(0)
    assert len(shares) > 1
    assert_close(
        advantages_of(method, turns)[turns.index(lone)], -(0.75**0.5) * len(shares) * shares, rtol=0, atol=1e-4
    )


def test_weights_of_one_give_grpo():
    model, turns = make_model(), make_turns()
    released = {"advantage_options": {"scope": "turn", "invalid_residual": "released"}}
    expected = []
    for task in range(len(EPISODES)):
        own = [turn for turn in turns if turn.position[0] == task]
        returns = torch.tensor([turn.reward - 0.1 * (not turn.valid) for turn in own]).double()
        standardised = (returns - returns.mean()) / (returns.std() + 1e-6)
        expected += [value.expand(len(turn.response)) for value, turn in zip(standardised, own, strict=True)]
    for credit in (None, {"allocation": "span", "density_max": 1.0}):
        assert_close(advantages_of(make_method(model, credit, **released), turns), expected, rtol=0, atol=1e-4)


def test_nothing_is_scored_that_cannot_affect_the_update():
    class Spy:
        def logprobs(self, rollouts, temperature):
            seen.extend(rollout.response for rollout in rollouts)
            return [torch.zeros(len(rollout.response)) for rollout in rollouts]

    seen, turns = [], [replace(turn, response=turn.position) for turn in make_turns()]
    make_method(None, scorer=Spy()).annotate(turns)
    assert not seen
    make_method(None, {"allocation": "span"}, scorer=Spy()).annotate(turns)
    assert {position[:2] for position in seen} == {(0, 0), (0, 1), (0, 3)}


@pytest.mark.parametrize("kind", [None, "opsd", "sdar", "opsd_released"])
def test_the_loss_after_an_update_equals_a_plain_computation(kind):
    model, reference, turns = make_model(), make_model(seed=1), make_turns()
    method = make_method(
        model,
        None if kind else {"allocation": "span"},
        policy=PolicyLoss(TEMPERATURE, 0.2, 3.0, 0.05, 0.02),
        distillation=kind and SelfDistillation(kind, 0.3, 5.0),
        reference=SharedPrefixScorer(reference, 64),
        several_updates=True,
    )
    annotated = method.annotate(turns)
    old = torch.cat([under(model, turn.prompt.ids, turn) for turn in turns])
    teacher = torch.cat([under(model, turn.teacher_prompt, turn) for turn in turns])
    with torch.no_grad():
        model.module.lm_head.weight.add_(torch.randn(VOCAB, 32) * 0.1)
    measured = accumulate(model, method, annotated, 40)

    whole = torch.cat([own_logprobs(model.module, turn, TEMPERATURE) for turn in turns])
    new = whole[range(len(old)), [token for turn in turns for token in turn.response]]
    advantage, ratio = torch.cat([rollout.notes["advantages"] for rollout in annotated]), (new - old).exp()
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
    loss = torch.where(advantage < 0, torch.minimum(loss, -3 * advantage), loss)
    g, h = torch.cat([under(reference, turn.prompt.ids, turn) for turn in turns]) - new, teacher - new
    loss = loss + 0.05 * (g.exp() - g - 1).clamp(-10, 10) + 0.02 * (whole.exp() * whole).sum(1)
    terms = {"opsd": ratio * (h.exp() - 1 - h), "sdar": (5 * h).sigmoid().detach() * h, "opsd_released": h / 2}
    loss = (loss + 0.3 * terms.get(kind, 0)).mean()

    assert measured["clip_fraction"] > 0
    assert measured["loss"] == pytest.approx(loss.item(), rel=1e-4)
    parameters = list(model.module.parameters())
    assert_close([p.grad for p in parameters], list(torch.autograd.grad(loss, parameters)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("kind", "depends"), [("opsd", True), ("sdar", True), ("opsd_released", False)])
def test_only_the_released_opsd_gradient_ignores_the_teacher(kind, depends):
    gradients = []
    for turns in (make_turns(), [replace(turn, teacher_prompt=(9, 9)) for turn in make_turns()]):
        model = make_model()
        method = make_method(model, distillation=SelfDistillation(kind, 1.0, 5.0))
        accumulate(model, method, method.annotate(turns), 64)
        gradients.append(model.module.lm_head.weight.grad)
    assert torch.allclose(*gradients, atol=1e-5) != depends


def test_overflow_eats_the_hints_and_markers_stay_text():
    tokenizer = make_tokenizer(chat=True)
    prompts = TurnPrompts(PromptEncoder(tokenizer, {}), 16, cut_overlong=False)
    prompt, hints = prompts.student(Episode("t", message="go<end><bot>")), prompts.hints("look<user>up")
    assert [tokenizer.decode(token) for token in prompt.ids if token < 4] == ["<user>", "<end>", "<bot>"]
    assert tokenizer.decode(prompts.teacher(prompt, hints)) == "serup<user>goendbot<end><bot>"
    assert min(hints) >= 4

    overlong = Episode("t", message="x" * 20 + "go")
    with pytest.raises(ValueError, match=r"task 't', turn 1: the prompt has 25 tokens and the limit is 16.*cut"):
        prompts.student(overlong)
    assert tokenizer.decode(replace(prompts, cut_overlong=True).student(overlong).ids) == "x" * 12 + "go<end><bot>"
