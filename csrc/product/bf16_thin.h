// The bf16 product for a few rows of a. Packing b would cost more than the arithmetic, so a is packed instead.
#pragma once

#include <cstdlib>

#include "bf16_words.h"

namespace opdkern {
namespace {

constexpr Index kMaxThinRows = 64;
constexpr int kLines = 12;  // lines of b at a time: enough sums to hide the dot product's latency
constexpr Index kPairsPerThinPrefetch = 8;

struct ThinBlock {
  const Word* panels;
  const char* const* lines;
  Output out;
  Index rows, width, pairs;
  bool add;
};

template <int Vectors>
__attribute__((noinline)) void multiply_thin_block(const ThinBlock& block, Prefetcher& next_b) {
  __m512 sums[kLines][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < kLines * Vectors; ++i) sums[i / Vectors][i % Vectors] = _mm512_setzero_ps();
  for (Index pair = 0; pair < block.pairs;) {
    next_b.step();
    for (const Index pause = least(pair + kPairsPerThinPrefetch, block.pairs); pair < pause; ++pair) {
      __m512bh rows[Vectors];
      for (int j = 0; j < Vectors; ++j)
        rows[j] = (__m512bh)_mm512_load_si512(block.panels + (j * block.pairs + pair) * kLanes);
#pragma GCC unroll 12
      for (int i = 0; i < kLines; ++i) {
        int value;
        __builtin_memcpy(&value, block.lines[i] + 4 * pair, sizeof value);
        for (int j = 0; j < Vectors; ++j)
          sums[i][j] = _mm512_dpbf16_ps(sums[i][j], rows[j], (__m512bh)_mm512_set1_epi32(value));
      }
    }
  }
  const __mmask16 columns = first_lanes(block.width), added = block.add ? columns : 0;
#pragma GCC unroll 2
  for (int j = 0; j < Vectors; ++j) {
    __m512i square[kLanes] = {};
#pragma GCC unroll 12
    for (int i = 0; i < kLines; ++i) square[i] = (__m512i)sums[i][j];
    transpose(square);
    for (Index i = 0; i < least(kLanes, block.rows - j * kLanes); ++i) {
      float* target = row_of(block.out, j * kLanes + i);
      _mm512_mask_storeu_ps(target, columns, _mm512_maskz_loadu_ps(added, target) + (__m512)square[i]);
    }
  }
}

inline bool multiply_thin(const Product& p, int threads) {
  const Index pairs = p.k / 2, steps = ceil_div(p.m, 2 * kLanes) * ceil_div(pairs, kPairsPerThinPrefetch);
  Word* panels = (Word*)std::aligned_alloc(64, ceil_div(p.m, kLanes) * pairs * 64);
  if (!panels) return false;
  pack_transposing<kLanes>(p.a, p.m, p.k, panels);

#pragma omp parallel for num_threads(threads) schedule(static) if (p.n * p.k > (1 << 15))
  for (Index n0 = 0; n0 < p.n; n0 += kLines) {
    const Index width = least(kLines, p.n - n0), next_n = n0 + width;
    const char* lines[kLines];
    for (int i = 0; i < kLines; ++i) lines[i] = line_of(p.b, n0 + least(i, width - 1));
    Prefetcher next_b(offset(p.b, next_n, 0), least(kLines, p.n - next_n), p.k, steps);
    for (Index m0 = 0; m0 < p.m; m0 += 2 * kLanes) {
      const ThinBlock block{panels + m0 * pairs, lines, offset(p.out, m0, n0), p.m - m0, width, pairs, p.add};
      (block.rows > kLanes ? multiply_thin_block<2> : multiply_thin_block<1>)(block, next_b);
    }
  }
  std::free(panels);
  return true;
}

}  // namespace
}  // namespace opdkern
