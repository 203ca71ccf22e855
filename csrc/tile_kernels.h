// Kernels that choose among the columns of a tile, and that copy parts of one.
#pragma once

#include "logits.h"

namespace opdkern {
namespace {

// Each task sums its own columns, so the result does not depend on the threads.
template <bool Plain>
void column_norms_of(Extent extent, Logits logits, const float* offsets, float* out) {
  constexpr Index kColumns = 4096;
  constexpr int kRows = 4;  // several streams from memory at once
  for_each_task((extent.columns + kColumns - 1) / kColumns, extent, [=](Index task) {
    const Index begin = task * kColumns, end = least(begin + kColumns, extent.columns);
    for (Index column = begin; column < end; ++column) out[column] = 0;
    for (Index first = 0; first < extent.rows; first += kRows) {
      const auto row = [=](int i) { return LogitRow<Plain>(logits, least(first + i, extent.rows - 1)); };
      const auto offset = [=](int i) { return first + i < extent.rows ? offsets[first + i] : -kFloor; };
      const LogitRow<Plain> rows[kRows] = {row(0), row(1), row(2), row(3)};
      const float shifts[kRows] = {offset(0), offset(1), offset(2), offset(3)};
      sweep(begin, end, [=](auto step) INLINE_LAMBDA {
        Vec squares = step.template load<Vec>(out);
        for (int i = 0; i < kRows; ++i) squares += exp(2 * (rows[i].load(step) - shifts[i]));
        step.store(out, squares);
      });
    }
    for (Index column = begin; column < end; ++column) out[column] = __builtin_sqrtf(out[column]);
  });
}

void column_norms(Extent extent, Logits logits, const float* offsets, float* out) {
  (is_plain(logits) ? column_norms_of<true> : column_norms_of<false>)(extent, logits, offsets, out);
}

Index draw_columns(Index columns, Draw job) {
  Index count = 0;
  sweep(0, columns, [&](auto step) INLINE_LAMBDA {
    const Vec chances = clamp(step.template load<Vec>(job.norms) / job.threshold, job.least_chance, 1);
    const Ints kept = ~(step.template load<Vec>(job.uniforms) >= chances) & 1;
    for (int lane = 0; lane < step.count; ++lane) {
      job.ids[count] = step.column + lane, job.chances[count] = chances[lane];
      count += kept[lane];
    }
  });
  return count;
}

void take_columns(Extent extent, Tile source, const Index* ids, Tile out) {
  for_each_task(extent.rows, extent, [=](Index row) {
    const float* from = floats(source, row);
    float* to = floats(out, row);
    for (Index i = 0; i < extent.columns; ++i) to[i] = from[ids[i]];
  });
}

void scale_rows(Extent extent, Tile source, const Index* ids, float factor, Tile out) {
  for_each_task(extent.rows, extent, [=](Index row) {
    const Index id = ids ? ids[row] : row;
    const Row to(out, row);
    if (id < 0) return (void)__builtin_memset(to.data, 0, extent.columns * (to.bf16 ? 2 : 4));
    const float* from = floats(source, id);
    sweep(0, extent.columns, [=](auto step) INLINE_LAMBDA { to.store(step, step.template load<Vec>(from) * factor); });
  });
}

}  // namespace
}  // namespace opdkern
