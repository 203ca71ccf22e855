// What the CPU kernels take and offer. opdkern/kernels/interface.py gives the meaning of each.
#pragma once

#include <cstdint>

namespace opdkern {

using Index = std::int64_t;

// A matrix of fp32 or bf16 with contiguous rows.
struct Tile {
  void* data;
  Index stride;
  bool bf16;
};

// logit = scale * raw, or cap * tanh(scale * raw / cap) where cap is not zero.
struct Logits {
  Tile raw;
  float scale, cap;
};

// The rows of a call, and the part of the vocabulary that its tiles hold.
struct Extent {
  Index rows, columns, first_column;
  int threads;
};

enum Stat { kPeakIndex, kPeak, kLogSum, kEntropy, kTeacherPeak, kTeacherLogSum, kTeacherAtPeak, kCentre, kDivergence };
enum Kind { kReverseKL, kForwardKL, kJSD };
enum Regulation { kUnregulated, kClip, kLogScale };

struct SoftmaxGradient {
  Tile coefficients, ids, values, out;
  Index id_count;
};

struct Divergence {
  Logits student, teacher;
  int kind;
  double beta;
  bool find_stats;
  Tile upstream, out;  // out.data is null where no gradient is wanted
};

struct Draw {
  const float *norms, *uniforms;
  float threshold, least_chance;
  Index* ids;
  float* chances;
};

struct Advantages {
  const float *logprobs, *teacher_logprobs;
  const std::uint8_t* mask;  // or null
  float *out, *sums;  // four sums for each segment, as scratch
  float *means, *raw_means, *clip_fraction;
  Index segment;
  int regulation;
  float low, high;
};

// A turn owns entries [first_token[u], first_token[u + 1]), of which the first tokens[u] are real.
struct Rectification {
  const Index *first_token, *tokens;
  const float *logprobs, *teacher_logprobs, *cross_logprobs, *weights, *alpha;
  float* out;
  Index sources;
  bool mixture;
};

struct RowKernels {
  void (*softmax_stats)(Extent, Logits, Tile stats);
  void (*softmax_gradient)(Extent, Logits, Tile stats, SoftmaxGradient);
  void (*divergence)(Extent, Divergence, Tile stats);
  void (*column_norms)(Extent, Logits, const float* offsets, float* out);
  Index (*draw_columns)(Index columns, Draw);
  void (*take_columns)(Extent, Tile source, const Index* ids, Tile out);
  void (*scale_rows)(Extent, Tile source, const Index* ids, float factor, Tile out);
  void (*advantages)(Extent, Advantages);
  void (*rectify)(Extent, Rectification);  // a row is a turn, and the columns are all turns' entries
};

extern const RowKernels baseline_kernels, avx2_kernels, avx512_kernels;

// An operand of bf16 or fp32, indexed by its free dimension and by the one that is summed over. One stride is 1.
struct Operand {
  const char* data;
  Index element_bytes, free_stride, depth_stride;
  const Index* ids;  // or null: which contiguous lines make up the operand
};

struct Output {
  float* data;
  Index stride;
  const Index* ids;  // or null: the distinct rows that are written
};

// out[m, n] (+)= a[m, k] b[k, n], summed in fp32. `a` has no ids.
struct Product {
  Operand a, b;
  Output out;
  Index m, n, k;
  bool add;
};

// Each returns false if memory ran out.
bool multiply_avx512_bf16(const Product&, int threads);  // both operands are bf16
bool multiply_avx2(const Product&, int threads);         // a is fp32

}  // namespace opdkern
