// Products with fp32 sums, for few rows against a large matrix. Compiled once for each kind of word.
#include <cstdlib>

#ifdef __AVX512BF16__
#include "bf16_thin.h"
#else
#include "fp32_thin.h"
#endif

namespace opdkern {
namespace {

constexpr Index kMaxDepth = 1024;
constexpr Index kMaxPartialBytes = 4 << 20;  // for threads that split the depth, all together

// One strip of a against one panel of b.
struct Strip {
  const char* a;
  Index a_row_bytes, a_word_bytes;
  const Word* panel;
  float* const* out_rows;  // the strip's own, then those to prefetch for the strip after it
  Index column, width, words;
  bool add;
};

template <int Rows>
__attribute__((noinline)) void multiply_strip(const Strip& strip, Prefetcher& next_a, Prefetcher& next_b) {
  Vec sums[Rows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec{};
  const char* a = strip.a;
  const Index row_bytes = strip.a_row_bytes, word_bytes = strip.a_word_bytes;
  const Word *b = strip.panel, *end = b + strip.words * kPanel;
  // The next strip's output is fetched a little at a time: a burst of misses would stall the arithmetic.
  const Index rows_per_pause = strip.words > 5 * kWordsPerPrefetch ? 1 : strip.words > 2 * kWordsPerPrefetch ? 2 : 3;
  for (Index fetched = 0; b < end;) {
    for (const Index stop = least(fetched + rows_per_pause, kStrip); fetched < stop; ++fetched)
      for (int j = 0; j < kPanel; j += 16)
        __builtin_prefetch(strip.out_rows[kStrip + fetched] + strip.column + j, 0, 2);
    next_a.step();
    next_b.step();
    const Word* pause = b + least(end - b, kWordsPerPrefetch * kPanel);
    do {
      Bits columns[kVectors];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) columns[j] = ((const Bits*)b)[j];
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) {
        Word word;
        __builtin_memcpy(&word, a + i * row_bytes, sizeof word);
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(sums[i][j], word + Bits{}, columns[j]);
      }
      a += word_bytes, b += kPanel;
    } while (b < pause);
  }
  const Index width = strip.width;
  const bool add = strip.add;
  float* out[Rows];
  for (int i = 0; i < Rows; ++i) out[i] = strip.out_rows[i] + strip.column;
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i)
    store_sums(out[i / kVectors], i % kVectors, width, add, sums[i / kVectors][i % kVectors]);
}

constexpr decltype(&multiply_strip<1>) kStripKernels[kStrip] = {
    multiply_strip<1>, multiply_strip<2>, multiply_strip<3>, multiply_strip<4>, multiply_strip<5>, multiply_strip<6>};

// The size of equal blocks, in whole units, that cover `total` with none above `limit`.
Index block_size(Index total, Index limit, Index unit) {
  return ceil_div(ceil_div(total, unit), ceil_div(total, limit / unit * unit)) * unit;
}

// `scratch` has room for one block of b and one panel of a.
void multiply_on_one_thread(Product p, Word* scratch) {
  // Where the lines of b run along n, shallower blocks take them whole.
  const Index depth_step = block_size(p.k, p.b.depth_stride == 1 ? kMaxDepth : 256, 32);
  const Index width_step = block_size(p.n, kBlockWords * kDepthInWord / depth_step, kPanel);
  Word *packed_b = scratch, *packed_a = scratch + kBlockWords;

  for (Index k0 = 0; k0 < p.k; k0 += depth_step) {
    const Index depth = least(depth_step, p.k - k0), words = ceil_div(depth, kDepthInWord);
    const bool a_in_place = p.a.depth_stride == 1 && depth % kDepthInWord == 0;
    const Index height_step = a_in_place ? 8 * kStrip : kPackedRows;
    for (Index n0 = 0; n0 < p.n; n0 += width_step) {
      const Index width = least(width_step, p.n - n0);
      const Index steps_per_strip = ceil_div(width, kPanel) * ceil_div(words, kWordsPerPrefetch);
      const bool last_across = n0 + width == p.n;
      const Index next_n = last_across ? 0 : n0 + width, next_k = last_across ? k0 + depth : k0;
      const Index next_depth = least(depth_step, p.k - next_k);
      pack(offset(p.b, n0, k0), width, depth, packed_b);
      Prefetcher next_b(offset(p.b, next_n, next_k), least(width_step, p.n - next_n), next_depth,
                        steps_per_strip * ceil_div(p.m, kStrip));

      for (Index m0 = 0; m0 < p.m; m0 += height_step) {
        const Index height = least(height_step, p.m - m0), next_m = m0 + height;
        const Index steps = steps_per_strip * ceil_div(height, kStrip);
        Prefetcher next_a = next_m < p.m
                                ? Prefetcher(offset(p.a, next_m, k0), least(height_step, p.m - next_m), depth, steps)
                                : Prefetcher(offset(p.a, 0, next_k), least(height_step, p.m), next_depth, steps);
        const Operand a = offset(p.a, m0, k0);
        const Index row_bytes = a.element_bytes * a.free_stride;
        const Strips strips = a_in_place ? Strips{a.data, kStrip * row_bytes, row_bytes, sizeof(Word)}
                                         : pack_strips(a, height, depth, packed_a);

        for (Index i = 0; i < height; i += kStrip) {
          const Index rows = least(kStrip, height - i);
          const bool last_down = m0 + i + rows == p.m;
          float* out_rows[2 * kStrip];
          for (Index row = 0; row < kStrip; ++row) {
            out_rows[row] = row_of(p.out, least(m0 + i + row, p.m - 1)) + n0;
            const Index next_row = least((last_down ? 0 : m0 + i + rows) + row, p.m - 1);
            out_rows[kStrip + row] = row_of(p.out, next_row) + (last_down ? next_n : n0);
          }
          for (Index j = 0; j < width; j += kPanel)
            kStripKernels[rows - 1]({strips.data + i / kStrip * strips.strip_bytes, strips.row_bytes, strips.word_bytes,
                                     packed_b + j * words, out_rows, j, width - j, words, p.add || k0 > 0},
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
      const Index deep = least(threads / (down * across), 1 + kMaxPartialBytes / (4 * p.m * p.n));
      const Share s{ceil_div(p.m, down * 32) * 32, ceil_div(p.n, across * kPanel) * kPanel,
                    ceil_div(p.k, deep * 32) * 32};
      // In multiply-adds: fetching an element costs about 16 of them, and merging a partial sum about 64.
      const double m = least(s.m, p.m), cost = (m * s.n + 16 * (m + s.n)) * s.k + 64.0 * (deep - 1) * p.m * p.n;
      if (cost < best_cost) best = s, best_cost = cost;
    }
  }
  return best;
}

bool is_thin(const Product& p) {
  return p.m <= kMaxThinRows && p.a.depth_stride == 1 && p.b.depth_stride == 1 && p.k % kDepthInWord == 0;
}

}  // namespace

bool OPDKERN_MULTIPLY(const Product& product, int threads) {
  if (is_thin(product)) return multiply_thin(product, threads);
  const Index m = product.m, n = product.n, k = product.k;
  const Output out = product.out;
  const Share share = cheapest_share(product, m * n * k > (1 << 20) ? threads : 1);
  const Index down = ceil_div(m, share.m), across = ceil_div(n, share.n), deep = ceil_div(k, share.k);
  const Index tasks = down * across * deep, scratch_words = kBlockWords + kMaxDepth * kPackedRows / kDepthInWord;
  Word* scratch = (Word*)std::aligned_alloc(64, ceil_div(tasks * scratch_words + (deep - 1) * m * n, 16) * 64);
  if (!scratch) return false;
  float* partials = (float*)(scratch + tasks * scratch_words);

#pragma omp parallel num_threads(threads) if (tasks > 1)
  {
#pragma omp for schedule(static, 1)
    for (Index task = 0; task < tasks; ++task) {
      const Index m0 = task % down * share.m, n0 = task / down % across * share.n, layer = task / down / across;
      const Index k0 = layer * share.k;
      const Output target = layer ? Output{partials + (layer - 1) * m * n, n, {}} : out;
      multiply_on_one_thread({offset(product.a, m0, k0), offset(product.b, n0, k0), offset(target, m0, n0),
                              least(share.m, m - m0), least(share.n, n - n0), least(share.k, k - k0),
                              product.add && !layer},
                             scratch + task * scratch_words);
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
