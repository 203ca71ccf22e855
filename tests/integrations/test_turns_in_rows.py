import pytest
import torch

import opdkern
from opdkern.integrations.turns import span_advantages, turn_starts

MASK = torch.tensor([[1, 1, 0, 1, 0, 1, 0, 1], [0, 0, 0, 0, 0, 0, 0, 0], [1, 0, 0, 1, 1, 1, 0, 0]]).bool()


@pytest.mark.parametrize("distance", [None, torch.tensor([torch.nan, 0.0, 0.5, 0.0, torch.nan, 0.2])])
def test_rows_are_split_into_turns(distance):
    gaps = torch.randn(MASK.shape, generator=torch.Generator().manual_seed(0)).masked_fill(~MASK, torch.nan)
    advantages = torch.tensor([1.0, 3.0, -2.0])
    options = {"allocation": "turn"} if distance is None else {"distance": distance}
    counts = torch.tensor([2, 1, 1, 1, 1, 3])
    expected = opdkern.span_credit(gaps[MASK], counts, [[4, 2]], advantages=advantages[::2], **options)
    found = span_advantages(gaps, MASK.long(), advantages, distance=distance)
    assert turn_starts(MASK).sum(1).tolist() == [4, 0, 2]
    assert torch.equal(found[MASK], expected)
    assert not found[~MASK].any()


def test_no_turns_and_wrong_shapes():
    assert not span_advantages(torch.ones(1, 8), MASK[1:2], torch.ones(1)).any()
    with pytest.raises(ValueError, match=r"advantages \[rows\]"):
        span_advantages(torch.ones(3, 8), MASK, torch.ones(3, 8))
