// The arithmetic and the packing for AVX512-BF16, whose dot product takes pairs that are adjacent in depth.
#pragma once

#include "operands.h"

namespace opdkern {
namespace {

constexpr Index kDepthInWord = 2;
constexpr int kVectors = 4;  // 6 x 64 sums fill 24 of the 32 vector registers
// A panel holds, for each pair in depth, this many pairs along the free dimension. Edges are filled with zeros.
constexpr Index kPanel = kVectors * kLanes;
constexpr Index kPackedRows = kPanel;
constexpr Index kWordsPerPrefetch = 16;  // about 200 cycles of arithmetic
constexpr Index kBlockWords = 80 << 10;  // a packed block of b and its prefetched successor share the L2 cache

inline std::uint32_t first_lanes(Index count) { return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1; }

INLINE Vec multiply_add(Vec sums, Bits a, Bits b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }

// Writes or adds those of a panel's sums that lie within `width`.
INLINE void store_sums(float* row, int vector, Index width, bool add, Vec sums) {
  const std::uint64_t columns = ~0ull >> (kPanel - least(width, kPanel)), added = columns & -std::uint64_t(add);
  const int start = vector * kLanes;
  _mm512_mask_storeu_ps(row + start, columns >> start, _mm512_maskz_loadu_ps(added >> start, row + start) + sums);
}

inline __m512i load_up_to_32(const char* line, Index start, Index count) {
  return _mm512_maskz_loadu_epi16(first_lanes(count), line + 2 * start);
}

// The free dimension is contiguous: interleave two lines at a time.
inline void pack_interleaving(Operand x, Index width, Index depth, Word* panels) {
  typedef std::uint16_t Order __attribute__((vector_size(64)));
  Order low{};
  for (int i = 0; i < 32; ++i) low[i] = i / 2 + i % 2 * 32;
  const Order high = low + 16;
  const Index pairs = ceil_div(depth, 2);
  for (Index pair = 0; pair < pairs; ++pair) {
    const char *line = line_of(x, 2 * pair), *second_line = line_of(x, least(2 * pair + 1, depth - 1));
    const Index second_width = 2 * pair + 1 < depth ? width : 0;
    for (Index i = 0; i < ceil_div(width, kPanel) * kPanel; i += 32) {
      const __m512i even = load_up_to_32(line, i, width - i);
      const __m512i odd = load_up_to_32(second_line, i, second_width - i);
      Word* target = panels + (i / kPanel * pairs + pair) * kPanel + i % kPanel;
      _mm512_store_si512(target, _mm512_permutex2var_epi16(even, (__m512i)low, odd));
      _mm512_store_si512(target + 16, _mm512_permutex2var_epi16(even, (__m512i)high, odd));
    }
  }
}

// 16 x 16 words, by four perfect shuffles.
INLINE void transpose(__m512i (&lines)[16]) {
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
inline void pack_transposing(Operand x, Index width, Index depth, Word* panels) {
  const Index pairs = ceil_div(depth, 2);
  for (Index i = 0; i < ceil_div(width, Panel) * Panel; i += 16) {
    const char* starts[16];
    for (int j = 0; j < 16; ++j) starts[j] = line_of(x, least(i + j, width - 1));
    for (Index pair = 0; pair < pairs; pair += 16) {
      __m512i lines[16];
#pragma GCC unroll 16
      for (int j = 0; j < 16; ++j) lines[j] = load_up_to_32(starts[j], 2 * pair, i + j < width ? depth - 2 * pair : 0);
      transpose(lines);
      Word* target = panels + (i / Panel * pairs + pair) * Panel + i % Panel;
#pragma GCC unroll 16
      for (int j = 0; j < 16; ++j)
        if (pair + j < pairs) _mm512_store_si512(target + j * Panel, lines[j]);
    }
  }
}

inline void pack(Operand x, Index width, Index depth, Word* panels) {
  (x.depth_stride == 1 ? pack_transposing<> : pack_interleaving)(x, width, depth, panels);
}

inline Strips pack_strips(Operand a, Index height, Index depth, Word* panel) {
  pack(a, height, depth, panel);
  return {(const char*)panel, 4 * kStrip, 4, 4 * kPanel};
}

}  // namespace
}  // namespace opdkern
