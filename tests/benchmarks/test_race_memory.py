"""The meter sees memory that torch does not know of, whether it is freed or kept."""

import pytest

from benchmarks import memory

pytestmark = pytest.mark.skipif(not memory.HAS_GLIBC, reason="the resident meter needs Linux with glibc")
MIB = 2**20


def test_the_peak_of_a_freed_allocation_counts_until_a_restart():
    meter = memory.ResidentMeter()
    block = b"x" * (64 * MIB)
    del block
    assert meter.peak() == pytest.approx(64 * MIB, abs=8 * MIB)
    meter.restart()
    assert meter.peak() < 8 * MIB


def test_a_cache_goes_on_counting_after_a_restart():
    meter = memory.ResidentMeter()
    cache = b"x" * (64 * MIB)
    meter.restart()
    assert meter.peak() == pytest.approx(len(cache), abs=8 * MIB)
