// Rearranges a bf16 operand into panels for AVX512-BF16, whose dot product takes pairs that are adjacent in depth.
#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace opdkern {
namespace {

// A panel holds, for each pair in depth, this many pairs along the free dimension. Edges are filled with zeros.
constexpr Index kPanel = 64;
using Pair = std::uint32_t;

inline Index min(Index a, Index b) { return a < b ? a : b; }
inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline std::uint32_t first_lanes(Index count) { return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1; }

struct Product {
  Operand a, b;
  Output out;
  Index m, n, k;
  bool add;
};

inline float* row_of(Output out, Index i) { return out.data + (out.ids ? out.ids[i] : i) * out.stride; }

inline Output offset(Output out, Index row, Index column) {
  if (out.ids) return {out.data + column, out.stride, out.ids + row};
  return {row_of(out, row) + column, out.stride, nullptr};
}

inline Operand offset(Operand x, Index free, Index depth) {
  if (!x.ids) return {x.data + free * x.free_stride + depth * x.depth_stride, x.free_stride, x.depth_stride, nullptr};
  const bool along_depth = x.depth_stride == 1;
  return {x.data + (along_depth ? depth : free), x.free_stride, x.depth_stride, x.ids + (along_depth ? free : depth)};
}

inline const std::uint16_t* line_of(Operand x, Index i) {
  return x.data + (x.ids ? x.ids[i] : i) * (x.depth_stride == 1 ? x.free_stride : x.depth_stride);
}

inline __m512i load_up_to_32(const std::uint16_t* source, Index count) {
  return _mm512_maskz_loadu_epi16(first_lanes(count), source);
}

// The free dimension is contiguous: interleave two lines at a time.
inline void pack_interleaving(Operand x, Index width, Index depth, Pair* panels) {
  typedef std::uint16_t Words __attribute__((vector_size(64)));
  Words low{};
  for (int i = 0; i < 32; ++i) low[i] = i / 2 + i % 2 * 32;
  const Words high = low + 16;
  const Index pairs = ceil_div(depth, 2);
  for (Index pair = 0; pair < pairs; ++pair) {
    const std::uint16_t *line = line_of(x, 2 * pair), *second_line = line_of(x, min(2 * pair + 1, depth - 1));
    const Index second_width = 2 * pair + 1 < depth ? width : 0;
    for (Index i = 0; i < ceil_div(width, kPanel) * kPanel; i += 32) {
      const __m512i even = load_up_to_32(line + i, width - i);
      const __m512i odd = load_up_to_32(second_line + i, second_width - i);
      Pair* target = panels + (i / kPanel * pairs + pair) * kPanel + i % kPanel;
      _mm512_store_si512(target, _mm512_permutex2var_epi16(even, (__m512i)low, odd));
      _mm512_store_si512(target + 16, _mm512_permutex2var_epi16(even, (__m512i)high, odd));
    }
  }
}

// 16 x 16 words, by four perfect shuffles.
__attribute__((always_inline)) inline void transpose(__m512i (&lines)[16]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  __m512i shuffled[16];
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
#pragma GCC unroll 8
    for (int j = 0; j < 8; ++j) {
      shuffled[2 * j] = _mm512_permutex2var_epi32(lines[j], low, lines[j + 8]);
      shuffled[2 * j + 1] = _mm512_permutex2var_epi32(lines[j], high, lines[j + 8]);
    }
#pragma GCC unroll 16
    for (int j = 0; j < 16; ++j) lines[j] = shuffled[j];
  }
}

// Depth is contiguous, so the pairs exist and need only be transposed.
template <Index Panel = kPanel>
inline void pack_transposing(Operand x, Index width, Index depth, Pair* panels) {
  const Index pairs = ceil_div(depth, 2);
  for (Index i = 0; i < ceil_div(width, Panel) * Panel; i += 16) {
    const std::uint16_t* starts[16];
    for (int j = 0; j < 16; ++j) starts[j] = line_of(x, min(i + j, width - 1));
    for (Index pair = 0; pair < pairs; pair += 16) {
      __m512i lines[16];
#pragma GCC unroll 16
      for (int j = 0; j < 16; ++j) lines[j] = load_up_to_32(starts[j] + 2 * pair, i + j < width ? depth - 2 * pair : 0);
      transpose(lines);
      Pair* target = panels + (i / Panel * pairs + pair) * Panel + i % Panel;
#pragma GCC unroll 16
      for (int j = 0; j < 16; ++j)
        if (pair + j < pairs) _mm512_store_si512(target + j * Panel, lines[j]);
    }
  }
}

inline void pack(Operand x, Index width, Index depth, Pair* panels) {
  (x.depth_stride == 1 ? pack_transposing<> : pack_interleaving)(x, width, depth, panels);
}

// Pulls a block of an operand into cache a few lines at a time, while the block before it is multiplied.
class Prefetcher {
 public:
  Prefetcher(Operand x, Index width, Index depth, Index steps) : x_(x) {
    const bool along_depth = x.depth_stride == 1;
    run_bytes_ = 2 * (along_depth ? depth : width);
    runs_ = along_depth ? width : depth;
    lines_per_step_ = ceil_div(runs_ * ceil_div(run_bytes_, 64), steps);
  }

  __attribute__((always_inline)) void step() {
    const char* next = next_;
    for (Index lines = lines_per_step_; lines > 0; --lines, next += 64) {
      if (__builtin_expect(next >= end_, false)) {
        if (started_ == runs_) return void(lines_per_step_ = 0);
        next = (const char*)line_of(x_, started_++), end_ = next + run_bytes_;
      }
      _mm_prefetch(next, _MM_HINT_T1);
    }
    next_ = next;
  }

 private:
  Operand x_;
  const char *next_ = nullptr, *end_ = nullptr;
  Index run_bytes_, runs_, lines_per_step_, started_ = 0;
};

}  // namespace
}  // namespace opdkern
