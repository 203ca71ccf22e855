"""Compare Adam's update of the head under exact and approximate reverse KL, on real states."""

import argparse

import torch

import opdkern
from benchmarks.race import positive
from benchmarks.real_states import cached_real_states

# Adam treats each row apart, so a part of the head shows as much as all of it.
ROW_STEP = 8
# Rows of the head, by their exact gradient's size.
BANDS = {"largest 1%": (0, 0.01), "next 9%": (0.01, 0.1), "next 40%": (0.1, 0.5), "smallest 50%": (0.5, 1)}


def head_gradients(states: dict[str, torch.Tensor], rows: torch.Tensor, approximate: bool) -> torch.Tensor:
    inputs = states["hidden"][rows], states["weight"], states["teacher_hidden"][rows], states["teacher_weight"]
    loss = opdkern.linear_divergence(*inputs, approximate=approximate)
    return torch.autograd.grad(loss, states["weight"])[0][::ROW_STEP].float()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adam", description=__doc__)
    parser.add_argument("--steps", type=positive, default=24, help="default: %(default)s")
    parser.add_argument("--tokens", type=positive, default=512, help="in a step (default: %(default)s)")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    states = torch.load(cached_real_states())
    states["weight"].requires_grad_()

    # The head itself stays put, so that both optimisers see gradients of the same point.
    exact, approximate = (torch.zeros(states["weight"][::ROW_STEP].shape) for _ in range(2))
    optimizer = torch.optim.Adam([exact, approximate])
    squares, empty_steps = torch.zeros(2, len(exact))
    for _ in range(args.steps):
        rows = torch.randint(len(states["tokens"]) - args.tokens + 1, ()) + torch.arange(args.tokens)
        exact.grad, approximate.grad = (head_gradients(states, rows, choice) for choice in (False, True))
        squares += exact.grad.square().sum(1)
        empty_steps += ~approximate.grad.any(1)
        optimizer.step()

    print("| rows, by gradient | steps without one | distance moved / exact | cosine with exact |")
    print("| --- | ---: | ---: | ---: |")
    order = squares.argsort(descending=True)
    for name, (start, stop) in BANDS.items():
        band = order[round(start * len(order)) : round(stop * len(order))]
        ours, wanted = approximate[band].flatten(), exact[band].flatten()
        idle, cosine = empty_steps[band].mean() / args.steps, torch.cosine_similarity(ours, wanted, 0)
        print(f"| {name} | {idle:.0%} | {ours.norm() / wanted.norm():.2f} | {cosine:.2f} |")


if __name__ == "__main__":
    main()
