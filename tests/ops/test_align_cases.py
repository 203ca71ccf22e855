"""Numbers recorded from the AlignOPSD authors' routines. The cases on text are with the method's tests."""

import math

import pytest
import torch
from recorded import load_cases

import opdkern
from opdkern.ops.align.credit import CUT_KINDS
from opdkern.ops.align.layout import Trajectories
from opdkern.ops.align.matching import MatchSettings, match_by_similarity

RECORDED = load_cases("align-opsd.json")
pytestmark = pytest.mark.cases


def cases(kind):
    chosen = [case for case in RECORDED["cases"] if case["kind"] == kind]
    return pytest.mark.parametrize(
        ("x", "expected"), [pytest.param(c["input"], c["expected"], id=c["name"]) for c in chosen]
    )


def assert_matches(got, expected):
    def compare(got, want, name):
        if isinstance(want, list):
            assert len(got) == len(want), name
            for pair in zip(got, want, strict=True):
                compare(*pair, name)
        elif want is None:
            assert math.isnan(got) or got == math.inf, name
        else:
            assert abs(got - want) <= (RECORDED["atol"] + RECORDED["rtol"] * abs(want)) * isinstance(want, float), name

    for name, want in expected.items():
        compare(got[name].tolist() if isinstance(got[name], torch.Tensor) else got[name], want, name)


def flat(nested, device):
    return torch.tensor([math.nan if value is None else value for values in nested for value in values], device=device)


def selection(matches):
    used = matches.sources >= 0
    return {
        "sources": [row[mask].tolist() for row, mask in zip(matches.sources, used, strict=True)],
        "source_weights": [row[mask].tolist() for row, mask in zip(matches.weights, used, strict=True)],
        "alpha": matches.alpha,
    }


def cut_lists(cuts, sizes):
    return [part.nonzero()[:, 0].tolist() for part in cuts.split(sizes)]


def outcomes(x, settings, device):
    advantages, residual = opdkern.outcome_advantages(
        flat(x["rewards"], device),
        x["lengths"],
        action_valid=torch.tensor(x["action_valid"], device=device),
        invalid_penalty=settings["invalid_penalty"],
        invalid_residual="released",
        scope=settings["norm_scope"],
        normalize_std=settings["norm_std"],
    )
    return advantages, {"advantage": advantages.repeat_interleave(flat(x["lengths"], device)), "residual": residual}


@cases("select")
def test_select(best_device, x, expected):
    similarity = torch.tensor(x["similarity"], device=best_device)
    matches = match_by_similarity(
        lambda turns, out: out.copy_(similarity[turns, turns].T),
        Trajectories.checked(x["lengths"]),
        *(torch.tensor(x[name], device=best_device) for name in ("student_valid", "teacher_valid")),
        MatchSettings(x["gamma"], x["top_k"], x["tau_match"], 0.1, x["alpha_max"]),
    )
    assert_matches(selection(matches), expected)


@cases("segment")
def test_segment(best_device, x, expected):
    sizes, distance = [len(values) for values in x["distance"]], flat(x["distance"], best_device)
    ones = torch.ones_like(distance)
    options = x | {"distance": distance, "advantages": ones[: len(sizes)], "return_stats": True}
    _, stats = opdkern.span_credit(ones, ones.long(), [sizes], **options)
    kinds = {name: cut_lists(stats["cuts"] == number, sizes) for number, name in enumerate(CUT_KINDS)}
    assert_matches({"theta": stats["theta"], "cuts": cut_lists(stats["cuts"], sizes), **kinds}, expected)


@cases("project")
def test_project(best_device, x, expected):
    # Under turn allocation, evidence of log d gives a raw density of d.
    raw, tokens = (torch.tensor(x[name], device=best_device) for name in ("raw_density", "tokens"))
    _, stats = opdkern.span_credit(
        raw.clamp(min=1e-30).log().repeat_interleave(tokens),
        tokens,
        [[len(raw)]],
        advantages=raw.new_ones(1),
        allocation="turn",
        tau_credit=1.0,
        density_min=x["density_min"],
        density_max=x["density_max"],
        return_stats=True,
    )
    assert_matches(stats, {"raw_density": x["raw_density"], **expected})


@cases("advantage")
def test_advantage(best_device, x, expected):
    assert_matches(outcomes(x, x, best_device)[1], expected)


SPAN_SETTINGS = ["theta_min", "min_span", "max_span", "eta"]
SETTINGS = {"span": [*SPAN_SETTINGS, "quantile", "theta_max"], "random": SPAN_SETTINGS, "turn": ["eta"], "token": []}


@cases("pipeline")
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "padded"])
def test_pipeline(device, x, expected, packed):
    config, lengths, counts = x["config"], x["lengths"], [len(values) for values in x["student_logp"]]
    token_counts, sizes = torch.tensor(counts, device=device), flat(lengths, "cpu").tolist()

    def settings(*names):
        return {name: config[name] for name in names}

    def per_token(rows):
        return (
            flat(rows, device) if packed else flat([row + [None] * (9 - len(row)) for row in rows], device).view(-1, 9)
        )

    def ragged(values):
        rows = values.split(counts) if packed else values
        assert not any(row[count:].any() for row, count in zip(rows, counts, strict=True))
        return [row[:count].tolist() for row, count in zip(rows, counts, strict=True)]

    embeddings, flags = [], {}
    for role in ("student", "teacher"):
        rows = x[f"{role}_emb"]
        missing = [None] * max(len(row or ()) for row in x["student_emb"] + x["teacher_emb"])
        embeddings.append(flat([row or missing for row in rows], device).view(len(rows), -1))
        flags[f"{role}_valid"] = torch.tensor([row is not None for row in rows], device=device)
    matching = settings("gamma", "top_k", "tau_match", "tau_profile", "alpha_max")
    matches = opdkern.match_turns(*embeddings, lengths, **flags, **matching)

    scored = {(source, target): values for source, target, values in x["cross_logp"]}
    cross = [
        per_token([scored.get((source, target), [None] * counts[target]) for target, source in enumerate(slot)])
        for slot in matches.sources.T.tolist()
    ]
    logprobs = per_token(x["student_logp"]), per_token(x["teacher_logp"]), torch.stack(cross)
    gaps = opdkern.rectify_gaps(
        *logprobs, token_counts, weights=matches.weights, alpha=matches.alpha, **settings("aggregation")
    )
    advantages, got = outcomes(x, config, device)
    token_advantages, stats = opdkern.span_credit(
        *(gaps, token_counts, lengths),
        advantages=advantages,
        residual=got["residual"],
        distance=matches.distance,
        return_stats=True,
        **settings("allocation", "tau_credit", "density_min", "density_max", *SETTINGS[config["allocation"]]),
    )

    got |= selection(matches) | stats | {"distance": matches.distance}
    got |= {"rectified_gap": ragged(gaps), "token_advantage": ragged(token_advantages)}
    if "cuts" in stats:
        got["cuts"] = cut_lists(stats["cuts"], sizes)
        shares = zip(stats["span_share"].split(sizes), got["cuts"], strict=True)
        got["span_share"] = torch.cat([share[[0, *cuts]] for share, cuts in shares])
    assert_matches(got, expected)
