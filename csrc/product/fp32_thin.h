// The AVX2 product for a few rows of a. Nothing is packed: each sum is a dot product along two lines, read in place.
#pragma once

#include "fp32_words.h"

namespace opdkern {
namespace {

constexpr Index kMaxThinRows = 20;  // past this, packing b pays
constexpr int kThinRows = 4, kLines = 3;  // 12 sums, three lines of b and one of a fill the registers

struct ThinBlock {
  const char *a, *lines[kLines], *ahead[kLines];  // `ahead` is what to prefetch meanwhile
  Index a_row_bytes, ahead_bytes;                 // how far that moves for each vector of depth
  Output out;
  Index width, depth;
  bool add;
};

template <int Rows, bool Bf16>
__attribute__((noinline)) void multiply_thin_block(const ThinBlock& block) {
  Vec sums[Rows][kLines] = {};
  Index fetched = 0;
  sweep(0, block.depth, [&](auto step) INLINE_LAMBDA {
    Vec lines[kLines];
#pragma GCC unroll 3
    for (int j = 0; j < kLines; ++j) {
      lines[j] = Row({(void*)block.lines[j], 0, Bf16}, 0).load(step);
      _mm_prefetch(block.ahead[j] + fetched, _MM_HINT_T1);
    }
    fetched += block.ahead_bytes;
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) {
      Vec row = step.template load<Vec>((const float*)(block.a + i * block.a_row_bytes));
      asm("" : "+x"(row));  // or GCC loads it again for each line
#pragma GCC unroll 3
      for (int j = 0; j < kLines; ++j) sums[i][j] += row * lines[j];
    }
  });
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i) {
    const Vec halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[i][0], sums[i][1]), _mm256_hadd_ps(sums[i][2], Vec{}));
    const __m128 totals = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
    float* target = row_of(block.out, i);
    for (int j = 0; j < kLines && j < block.width; ++j) target[j] = block.add ? target[j] + totals[j] : totals[j];
  }
}

template <bool Bf16>
constexpr decltype(&multiply_thin_block<1, Bf16>) kThinKernels[kThinRows] = {
    multiply_thin_block<1, Bf16>, multiply_thin_block<2, Bf16>, multiply_thin_block<3, Bf16>,
    multiply_thin_block<4, Bf16>};

inline bool multiply_thin(const Product& p, int threads) {
  const auto& kernels = p.b.element_bytes == 2 ? kThinKernels<true> : kThinKernels<false>;
  // The passes over one group of lines each fetch their share of a later group.
  const Index ahead_bytes = ceil_div(kLanes * p.b.element_bytes, ceil_div(p.m, kThinRows));
  const Index share_bytes = ahead_bytes * (p.k / kLanes);

#pragma omp parallel for num_threads(threads) schedule(static) if (p.n * p.k > (1 << 15))
  for (Index n0 = 0; n0 < p.n; n0 += kLines) {
    ThinBlock block{p.a.data, {}, {}, 4 * p.a.free_stride, ahead_bytes, {}, p.n - n0, p.k, p.add};
    for (int j = 0; j < kLines; ++j) {
      block.lines[j] = line_of(p.b, least(n0 + j, p.n - 1));
      block.ahead[j] = line_of(p.b, least(n0 + 2 * kLines + j, p.n - 1));
    }
    for (Index m0 = 0; m0 < p.m; m0 += kThinRows) {
      block.out = offset(p.out, m0, n0);
      kernels[least(kThinRows, p.m - m0) - 1](block);
      block.a += kThinRows * block.a_row_bytes;
      for (const char*& line : block.ahead) line += share_bytes;
    }
  }
  return true;
}

}  // namespace
}  // namespace opdkern
