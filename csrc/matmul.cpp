// The product that torch lacks on a CPU: bf16 in, fp32 out.
#include <cstdlib>

#include "packing.h"
#include "thin_matmul.h"

namespace opdkern {
namespace {

constexpr int kStrip = 6;                   // 6 x 64 sums fill 24 of the 32 vector registers
constexpr Index kPairsPerPrefetch = 16;     // about 200 cycles of arithmetic
constexpr Index kBlockElements = 160 << 10;  // a packed block of b and its prefetched successor share the L2 cache
constexpr Index kMaxDepth = 1024;
constexpr Index kMaxPartialBytes = 4 << 20;  // for threads that split the depth, all together

// One strip of a, which is either in place or packed, against one panel of b.
struct Strip {
  const char* a;
  Index a_row_bytes, a_pair_bytes;
  const Pair* panel;
  float* const* out_rows;  // the strip's own, then those to prefetch for the strip after it
  Index column, width, pairs;
  bool add;
};

template <int Rows>
__attribute__((noinline)) void multiply_strip(const Strip& strip, Prefetcher& next_a, Prefetcher& next_b) {
  __m512 sums[Rows][4];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * 4; ++i) sums[i / 4][i % 4] = _mm512_setzero_ps();
  const char* a = strip.a;
  const Index row_bytes = strip.a_row_bytes, pair_bytes = strip.a_pair_bytes;
  const Pair *b = strip.panel, *end = b + strip.pairs * kPanel;
  // The next strip's output is fetched a little at a time: a burst of misses would stall the arithmetic.
  const Index rows_per_pause = strip.pairs > 5 * kPairsPerPrefetch ? 1 : strip.pairs > 2 * kPairsPerPrefetch ? 2 : 3;
  for (Index fetched = 0; b < end;) {
    for (const Index stop = min(fetched + rows_per_pause, kStrip); fetched < stop; ++fetched)
      for (int j = 0; j < 4; ++j) __builtin_prefetch(strip.out_rows[kStrip + fetched] + strip.column + j * 16, 0, 2);
    next_a.step();
    next_b.step();
    const Pair* pause = b + min(end - b, kPairsPerPrefetch * kPanel);
    do {
      __m512bh columns[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) columns[j] = (__m512bh)_mm512_load_si512(b + 16 * j);
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) {
        int pair;
        __builtin_memcpy(&pair, a + i * row_bytes, sizeof pair);
        const __m512bh repeated = (__m512bh)_mm512_set1_epi32(pair);
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) sums[i][j] = _mm512_dpbf16_ps(sums[i][j], repeated, columns[j]);
      }
      a += pair_bytes, b += kPanel;
    } while (b < pause);
  }
  const std::uint64_t columns = strip.width >= kPanel ? ~0ull : (1ull << strip.width) - 1;
  const std::uint64_t added = strip.add ? columns : 0;
  float* out[Rows];
  for (int i = 0; i < Rows; ++i) out[i] = strip.out_rows[i] + strip.column;
#pragma GCC unroll 24
  for (int i = 0; i < Rows * 4; ++i) {
    float* target = out[i / 4] + i % 4 * 16;
    const __m512 before = _mm512_maskz_loadu_ps(added >> (i % 4 * 16), target);
    _mm512_mask_storeu_ps(target, columns >> (i % 4 * 16), before + sums[i / 4][i % 4]);
  }
}

constexpr decltype(&multiply_strip<1>) kStripKernels[kStrip] = {
    multiply_strip<1>, multiply_strip<2>, multiply_strip<3>, multiply_strip<4>, multiply_strip<5>, multiply_strip<6>};

// The size of equal blocks, in whole units, that cover `total` with none above `limit`.
Index block_size(Index total, Index limit, Index unit) {
  return ceil_div(ceil_div(total, unit), ceil_div(total, limit / unit * unit)) * unit;
}

// `scratch` has room for one block of b and one panel of a.
void multiply_on_one_thread(Product p, Pair* scratch) {
  // Where the lines of b run along n, shallower blocks take them whole.
  const Index depth_step = block_size(p.k, p.b.depth_stride == 1 ? kMaxDepth : 256, 32);
  const Index width_step = block_size(p.n, kBlockElements / depth_step, kPanel);
  Pair *packed_b = scratch, *packed_a = scratch + kBlockElements / 2;

  for (Index k0 = 0; k0 < p.k; k0 += depth_step) {
    const Index depth = min(depth_step, p.k - k0), pairs = ceil_div(depth, 2);
    const bool a_in_place = p.a.depth_stride == 1 && depth % 2 == 0;
    const Index height_step = a_in_place ? 8 * kStrip : kPanel;
    for (Index n0 = 0; n0 < p.n; n0 += width_step) {
      const Index width = min(width_step, p.n - n0);
      const Index steps_per_strip = ceil_div(width, kPanel) * ceil_div(pairs, kPairsPerPrefetch);
      const bool last_across = n0 + width == p.n;
      const Index next_n = last_across ? 0 : n0 + width, next_k = last_across ? k0 + depth : k0;
      const Index next_depth = min(depth_step, p.k - next_k);
      pack(offset(p.b, n0, k0), width, depth, packed_b);
      Prefetcher next_b(offset(p.b, next_n, next_k), min(width_step, p.n - next_n), next_depth,
                        steps_per_strip * ceil_div(p.m, kStrip));

      for (Index m0 = 0; m0 < p.m; m0 += height_step) {
        const Index height = min(height_step, p.m - m0), next_m = m0 + height;
        const Index steps = steps_per_strip * ceil_div(height, kStrip);
        Prefetcher next_a = next_m < p.m
                                ? Prefetcher(offset(p.a, next_m, k0), min(height_step, p.m - next_m), depth, steps)
                                : Prefetcher(offset(p.a, 0, next_k), min(height_step, p.m), next_depth, steps);
        const Operand a = offset(p.a, m0, k0);
        if (!a_in_place) pack(a, height, depth, packed_a);
        const char* a_bytes = a_in_place ? (const char*)a.data : (const char*)packed_a;
        const Index row_bytes = a_in_place ? 2 * a.free_stride : 4, pair_bytes = a_in_place ? 4 : 4 * kPanel;

        for (Index i = 0; i < height; i += kStrip) {
          const Index rows = min(kStrip, height - i);
          const bool last_down = m0 + i + rows == p.m;
          float* out_rows[2 * kStrip];
          for (Index row = 0; row < kStrip; ++row) {
            out_rows[row] = row_of(p.out, min(m0 + i + row, p.m - 1)) + n0;
            const Index next_row = min((last_down ? 0 : m0 + i + rows) + row, p.m - 1);
            out_rows[kStrip + row] = row_of(p.out, next_row) + (last_down ? next_n : n0);
          }
          for (Index j = 0; j < width; j += kPanel)
            kStripKernels[rows - 1]({a_bytes + i * row_bytes, row_bytes, pair_bytes, packed_b + j * pairs, out_rows,
                                     j, width - j, pairs, p.add || k0 > 0},
                                    next_a, next_b);
        }
      }
    }
  }
}

// Each thread's share of the three dimensions.
struct Share {
  Index m, n, k;
};

Share cheapest_share(const Product& p, Index threads) {
  Share best{};
  double best_cost = __builtin_inf();
  for (Index down = 1; down <= threads; ++down) {
    for (Index across = 1; down * across <= threads; ++across) {
      const Index deep = min(threads / (down * across), 1 + kMaxPartialBytes / (4 * p.m * p.n));
      const Share s{ceil_div(p.m, down * 32) * 32, ceil_div(p.n, across * kPanel) * kPanel, ceil_div(p.k, deep * 32) * 32};
      // In multiply-adds: fetching an element costs about 16 of them, and merging a partial sum about 64.
      const double m = min(s.m, p.m), cost = (m * s.n + 16 * (m + s.n)) * s.k + 64.0 * (deep - 1) * p.m * p.n;
      if (cost < best_cost) best = s, best_cost = cost;
    }
  }
  return best;
}

}  // namespace

bool matmul_bf16(Operand a, Operand b, Output out, Index m, Index n, Index k, bool add, int threads) {
  const Product product{a, b, out, m, n, k, add};
  if (is_thin(product)) return multiply_thin(product, threads);
  const Share share = cheapest_share(product, m * n * k > (1 << 20) ? threads : 1);
  const Index down = ceil_div(m, share.m), across = ceil_div(n, share.n), deep = ceil_div(k, share.k);
  const Index tasks = down * across * deep, scratch_pairs = (kBlockElements + kMaxDepth * kPanel) / 2;
  Pair* scratch = (Pair*)std::aligned_alloc(64, ceil_div(tasks * scratch_pairs + (deep - 1) * m * n, 16) * 64);
  if (!scratch) return false;
  float* partials = (float*)(scratch + tasks * scratch_pairs);

#pragma omp parallel num_threads(threads) if (tasks > 1)
  {
#pragma omp for schedule(static, 1)
    for (Index task = 0; task < tasks; ++task) {
      const Index m0 = task % down * share.m, n0 = task / down % across * share.n, layer = task / down / across;
      const Index k0 = layer * share.k;
      const Output target = layer ? Output{partials + (layer - 1) * m * n, n, {}} : out;
      multiply_on_one_thread({offset(a, m0, k0), offset(b, n0, k0), offset(target, m0, n0), min(share.m, m - m0),
                              min(share.n, n - n0), min(share.k, k - k0), add && !layer},
                             scratch + task * scratch_pairs);
    }
    if (deep > 1) {
#pragma omp for
      for (Index i = 0; i < m; ++i)
        for (Index layer = 1; layer < deep; ++layer)
          for (Index j = 0; j < n; ++j) row_of(out, i)[j] += partials[((layer - 1) * m + i) * n + j];
    }
  }
  std::free(scratch);
  return true;
}

}  // namespace opdkern
