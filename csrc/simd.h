// Vectors as wide as the instruction set being compiled, and elementary functions on them.
// Everything has internal linkage, so that the linker cannot hand AVX-512 code to an older processor.
#pragma once

#include <cstdint>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

namespace opdkern {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));

// Where GCC makes several instructions of the generic form, and one would do. `at_least` keeps a NaN in x.
#if defined(__AVX512F__)
INLINE Vec at_least(Vec x, Vec low) { return _mm512_maskz_max_ps(0xffff, low, x); }
INLINE Ints widen(Halves x) { return (Ints)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x); }
INLINE Ints widen(Bytes x) { return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)x); }
#elif defined(__AVX2__)
INLINE Vec at_least(Vec x, Vec low) { return _mm256_max_ps(low, x); }
INLINE Ints widen(Halves x) { return (Ints)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Ints widen(Bytes x) { return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)x)); }
#else
INLINE Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
template <class Narrow>
INLINE Ints widen(Narrow x) {
  return __builtin_convertvector(x, Ints);
}
#endif

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }
INLINE Vec with_sign(Vec magnitude, Vec sign) { return (Vec)((Bits)magnitude | ((Bits)sign & 0x80000000u)); }
INLINE Vec clamp(Vec x, float low, float high) { return x > high ? splat(high) : at_least(x, splat(low)); }

INLINE Vec lane_numbers() {
  Vec lanes{};
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes;
}

INLINE float largest(Vec x) {
  float best = x[0];
  for (int i = 1; i < kLanes; ++i) best = x[i] > best ? x[i] : best;
  return best;
}

// For x up to 88. Results that would be subnormal are zero.
INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
  const Vec rounded = x * 1.44269504f + kRounder;
  const Vec n = rounded - kRounder;
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  const Vec series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return x < -87.f ? Vec{} : series * (Vec)((Bits)rounded << 23);
}

// Below this size, differences of exponentials come from a series.
constexpr float kSmall = 0.25f;

// exp(x) - 1 - x, for small x.
INLINE Vec exp_remainder(Vec x) {
  return x * x * (0.5f + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120 + x * (1.f / 720)))));
}

INLINE Vec expm1(Vec x, Vec exp_x) { return abs(x) < kSmall ? x + exp_remainder(x) : exp_x - 1; }

// log(u) for positive u. Near 1 it relies on the caller's more accurate u - 1.
INLINE Vec log(Vec u, Vec u_minus_one) {
  const Ints exponent = ((Ints)u - 0x3f3504f3) >> 23;  // leaves a mantissa between sqrt(1/2) and sqrt(2)
  const Vec f = exponent == 0 ? u_minus_one : (Vec)((Bits)u - ((Bits)exponent << 23)) - 1;
  const Vec s = f / (f + 2), s2 = s * s;
  const Vec series = s * (2 + s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7 + s2 * (2.f / 9)))));
  return u < __builtin_inff() ? series + __builtin_convertvector(exponent, Vec) * 0.693147181f : u;
}

// The lanes of one step along a row: all of them, or the first `count` at the row's end.
template <bool Partial>
struct Step {
  Index column;
  int count;

  template <class V, class T>
  INLINE V load(const T* row) const {
    V x{};
    __builtin_memcpy(&x, row + column, Partial ? count * sizeof(T) : sizeof x);
    return x;
  }
  template <class V, class T>
  INLINE void store(T* row, V x) const {
    __builtin_memcpy(row + column, &x, Partial ? count * sizeof(T) : sizeof x);
  }
  INLINE Vec fill_spare(Vec x, float spare) const {
    if constexpr (Partial) return lane_numbers() < float(count) ? x : splat(spare);
    return x;
  }
};

template <class Body>
INLINE void sweep(Index begin, Index end, Body body) {
  for (; begin + kLanes <= end; begin += kLanes) body(Step<false>{begin, kLanes});
  if (begin < end) body(Step<true>{begin, int(end - begin)});
}

constexpr Index kRun = 64 * kLanes;

// Adds what body(step, sums) sums along a row to `totals`.
// Short fp32 runs are added up in fp64, so that a long tail of tiny terms counts.
template <int N, class Body>
INLINE void sum_sweep(Index begin, Index end, double (&totals)[N], Body body) {
  double lanes[N][kLanes] = {};
  for (; begin < end; begin += kRun) {
    Vec sums[N] = {};
    sweep(begin, least(begin + kRun, end), [&](auto step) INLINE_LAMBDA { body(step, sums); });
    float run[N][kLanes];
    for (int i = 0; i < N; ++i) Step<false>{0, kLanes}.store(run[i], sums[i]);
    for (int i = 0; i < N; ++i)
      for (int lane = 0; lane < kLanes; ++lane) lanes[i][lane] += run[i][lane];
  }
  for (int i = 0; i < N; ++i)
    for (int lane = 0; lane < kLanes; ++lane) totals[i] += lanes[i][lane];
}

// One row of a tile, read and written as fp32.
struct Row {
  void* data;
  bool bf16;

  Row(Tile tile, Index row) : data((char*)tile.data + row * tile.stride * (tile.bf16 ? 2 : 4)), bf16(tile.bf16) {}

  template <class S>
  INLINE Vec load(S step) const {
    if (!bf16) return step.template load<Vec>((float*)data);
    return (Vec)((Bits)widen(step.template load<Halves>((std::uint16_t*)data)) << 16);
  }
  template <class S>
  INLINE void store(S step, Vec x) const {
    if (!bf16) return step.store((float*)data, x);
    const Bits bits = (Bits)x, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    step.store((std::uint16_t*)data, __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0, Halves));
  }
};

// Stands in for minus infinity and fills spare lanes: it has no mass, and zero times it is zero.
constexpr float kFloor = -1e30f;

template <class Body>
void for_each_task(Index tasks, Extent extent, Body body) {
  [[maybe_unused]] const bool worth_threads = extent.rows * extent.columns > (1 << 14);
#pragma omp parallel for schedule(guided) num_threads(extent.threads) if (worth_threads)
  for (Index task = 0; task < tasks; ++task) body(task);
}

}  // namespace
}  // namespace opdkern
