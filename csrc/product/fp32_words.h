// The arithmetic and the packing for AVX2. a is fp32, and a bf16 b is widened as it is packed.
#pragma once

#include "operands.h"

namespace opdkern {
namespace {

constexpr Index kDepthInWord = 1;
constexpr int kVectors = 2;  // 6 x 16 sums fill 12 of the 16 vector registers
constexpr Index kPanel = kVectors * kLanes;
constexpr Index kPackedRows = 8 * kStrip;
constexpr Index kWordsPerPrefetch = 32;  // about 200 cycles of arithmetic
constexpr Index kBlockWords = 54 << 10;  // under half of a 512 KiB L2 cache

INLINE Vec multiply_add(Vec sums, Bits a, Bits b) { return _mm256_fmadd_ps((Vec)a, (Vec)b, sums); }

// Writes or adds those of a panel's sums that lie within `width`.
INLINE void store_sums(float* row, int vector, Index width, bool add, Vec sums) {
  const Index start = vector * kLanes;
  if (__builtin_expect(width >= start + kLanes, true))
    return _mm256_storeu_ps(row + start, add ? _mm256_loadu_ps(row + start) + sums : sums);
  const __m256i columns = (__m256i)(lane_numbers() < float(width - start));
  _mm256_maskstore_ps(row + start, columns, add ? _mm256_maskload_ps(row + start, columns) + sums : sums);
}

// The free dimension is contiguous.
inline void pack_copying(Operand x, Index width, Index depth, Word* panels) {
  const Index padded = ceil_div(width, kPanel) * kPanel;
  for (Index d = 0; d < depth; ++d) {
    const Row line({(void*)line_of(x, d), 0, x.element_bytes == 2}, 0);
    const auto target = [&](Index i) INLINE_LAMBDA {
      return (Vec*)(panels + (i & -kPanel) * depth + d * kPanel + (i & (kPanel - 1)));
    };
    *target(padded - kLanes) = Vec{};
    sweep(0, width, [&](auto step) INLINE_LAMBDA { *target(step.column) = line.load(step); });
  }
}

// 16 bytes from each of eight lines become four vectors, each with one word of every line.
INLINE void transpose_words(const char* const (&lines)[kLanes], Index start, Vec (&words)[4]) {
  Vec halves[4];
#pragma GCC unroll 4
  for (int j = 0; j < 4; ++j)
    halves[j] = _mm256_loadu2_m128((const float*)(lines[j + 4] + start), (const float*)(lines[j] + start));
  const Vec low[2] = {_mm256_unpacklo_ps(halves[0], halves[1]), _mm256_unpacklo_ps(halves[2], halves[3])};
  const Vec high[2] = {_mm256_unpackhi_ps(halves[0], halves[1]), _mm256_unpackhi_ps(halves[2], halves[3])};
  words[0] = _mm256_shuffle_ps(low[0], low[1], 0x44), words[1] = _mm256_shuffle_ps(low[0], low[1], 0xee);
  words[2] = _mm256_shuffle_ps(high[0], high[1], 0x44), words[3] = _mm256_shuffle_ps(high[0], high[1], 0xee);
}

// Depth is contiguous. The last line pads the last panel.
template <int ElementBytes>
inline void pack_transposing(Operand x, Index width, Index depth, Word* panels) {
  constexpr Index kStep = 16 / ElementBytes;
  for (Index i = 0; i < ceil_div(width, kPanel) * kPanel; i += kLanes) {
    const char* lines[kLanes];
    for (int j = 0; j < kLanes; ++j) lines[j] = line_of(x, least(i + j, width - 1));
    Word* target = panels + i / kPanel * kPanel * depth + i % kPanel;
    Index d = 0;
    for (; d + kStep <= depth; d += kStep) {
      Vec words[4];
      transpose_words(lines, d * ElementBytes, words);
#pragma GCC unroll 8
      for (int j = 0; j < kStep; ++j, target += kPanel) {
        const Bits word = (Bits)words[j * 4 / kStep];
        *(Bits*)target = ElementBytes == 4 ? word : j % 2 ? word & 0xffff0000u : word << 16;
      }
    }
    for (; d < depth; ++d, target += kPanel)
      for (int j = 0; j < kLanes; ++j) {
        Word word = 0;
        __builtin_memcpy(&word, lines[j] + d * ElementBytes, ElementBytes);
        target[j] = word << (32 - 8 * ElementBytes);
      }
  }
}

inline void pack(Operand x, Index width, Index depth, Word* panels) {
  if (x.depth_stride != 1) return pack_copying(x, width, depth, panels);
  (x.element_bytes == 2 ? pack_transposing<2> : pack_transposing<4>)(x, width, depth, panels);
}

// Only an `a` whose free dimension is contiguous needs packing. Each strip becomes one run.
inline Strips pack_strips(Operand a, Index height, Index depth, Word* strips) {
  for (Index d = 0; d < depth; ++d) {
    const char* line = line_of(a, d);
    Word* target = strips + d * kStrip;
    Index i = 0;
    for (; i + kStrip <= height; i += kStrip) __builtin_memcpy(target + i * depth, line + 4 * i, 4 * kStrip);
    if (i < height) __builtin_memcpy(target + i * depth, line + 4 * i, 4 * (height - i));
  }
  return {(const char*)strips, 4 * kStrip * depth, 4, 4 * kStrip};
}

}  // namespace
}  // namespace opdkern
