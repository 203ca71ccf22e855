// Finding the parts of a product's matrices, and fetching them ahead.
#pragma once

#include "../simd.h"

namespace opdkern {
namespace {

// What one lane multiplies at a time: an fp32 value, or two bf16 values that are adjacent in depth.
using Word = std::uint32_t;

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

inline float* row_of(Output out, Index i) { return out.data + (out.ids ? out.ids[i] : i) * out.stride; }

inline Output offset(Output out, Index row, Index column) {
  if (out.ids) return {out.data + column, out.stride, out.ids + row};
  return {row_of(out, row) + column, out.stride, nullptr};
}

inline Operand offset(Operand x, Index free, Index depth) {
  if (x.ids) {
    const bool along_depth = x.depth_stride == 1;
    x.data += (along_depth ? depth : free) * x.element_bytes;
    x.ids += along_depth ? free : depth;
  } else {
    x.data += (free * x.free_stride + depth * x.depth_stride) * x.element_bytes;
  }
  return x;
}

inline const char* line_of(Operand x, Index i) {
  return x.data + (x.ids ? x.ids[i] : i) * (x.depth_stride == 1 ? x.free_stride : x.depth_stride) * x.element_bytes;
}

// The rows of a that one register tile takes.
constexpr int kStrip = 6;

// Rows of a, either in place or packed.
struct Strips {
  const char* data;
  Index strip_bytes, row_bytes, word_bytes;
};

// Pulls a block of an operand into cache a few lines at a time, while the block before it is multiplied.
class Prefetcher {
 public:
  Prefetcher(Operand x, Index width, Index depth, Index steps) : x_(x) {
    const bool along_depth = x.depth_stride == 1;
    run_bytes_ = x.element_bytes * (along_depth ? depth : width);
    runs_ = along_depth ? width : depth;
    lines_per_step_ = ceil_div(runs_ * ceil_div(run_bytes_, 64), steps);
  }

  __attribute__((always_inline)) void step() {
    const char* next = next_;
    for (Index lines = lines_per_step_; lines > 0; --lines, next += 64) {
      if (__builtin_expect(next >= end_, false)) {
        if (started_ == runs_) return void(lines_per_step_ = 0);
        next = line_of(x_, started_++), end_ = next + run_bytes_;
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
