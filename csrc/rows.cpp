// Statistics and gradients of rows of logits. docs/architecture.md derives the forms that avoid cancellation.
#include "logits.h"
#include "tile_kernels.h"
#include "token_kernels.h"

namespace opdkern {
namespace {

// The column of the largest logit. Runs are compared by their maxima, and only the best is searched.
template <class Source>
Index peak_column(const Source row, Index columns) {
  Index best_run = 0;
  float peak = kFloor;
  for (Index begin = 0; begin < columns; begin += kRun) {
    Vec peaks = splat(kFloor);
    sweep(begin, least(begin + kRun, columns), [&](auto step) INLINE_LAMBDA { peaks = at_least(peaks, row.load(step)); });
    if (const float top = largest(peaks); top > peak) peak = top, best_run = begin;
  }
  Vec found{};
  sweep(best_run, least(best_run + kRun, columns), [&](auto step) INLINE_LAMBDA {
    found = row.load(step) == peak ? step.fill_spare(lane_numbers() + float(step.column), 0) : found;
  });
  return Index(largest(found));
}

struct Softmax {
  float peak, log_sum, entropy, mean;
};

// `mean` is the sum of f(step, z, e) over the sum of e = exp(z - peak), for an f that is zero at the peak.
// The peak's own 1 stays out of the sums, which keeps a probability next to 1 exact.
template <class Source, class F>
INLINE Softmax softmax_of(const Source row, Index columns, Index peak_column, F f) {
  const float peak = row.at(peak_column);
  double totals[3] = {peak - peak};  // an infinite peak leaves a NaN
  const auto add = [=](auto step, Vec* sums) INLINE_LAMBDA {
    const Vec z = row.load(step), e = exp(z - peak);
    sums[0] += e;
    sums[1] += e * (z - peak);
    sums[2] += f(step, z, e);
  };
  for (int side = 0; side < 2; ++side) sum_sweep(side ? peak_column + 1 : 0, side ? columns : peak_column, totals, add);
  const double log_sum = __builtin_log1p(totals[0]), sum = 1 + totals[0];
  return {peak, float(log_sum), float(log_sum - totals[1] / sum), float(totals[2] / sum)};
}

constexpr auto kNoMean = [](auto, Vec, Vec) INLINE_LAMBDA { return Vec{}; };

void write_softmax(Index peak_column, Softmax softmax, float* stats) {
  stats[kPeakIndex] = peak_column;
  stats[kPeak] = softmax.peak;
  stats[kLogSum] = softmax.log_sum;
  stats[kEntropy] = softmax.entropy;
}

// The single column `id` of the vocabulary, if this tile holds it.
template <class Body>
INLINE void at_id(Extent extent, float id, Body body) {
  const Index column = Index(id) - extent.first_column;
  if (column >= 0 && column < extent.columns) body(Step<true>{column, 1});
}

template <bool Plain>
void softmax_stats_of(Extent extent, Logits logits, Tile stats) {
  for_each_task(extent.rows, extent, [&](Index row) {
    const LogitRow<Plain> student(logits, row);
    const Index peak = peak_column(student, extent.columns);
    write_softmax(peak, softmax_of(student, extent.columns, peak, kNoMean), floats(stats, row));
  });
}

void softmax_stats(Extent extent, Logits logits, Tile stats) {
  (is_plain(logits) ? softmax_stats_of<true> : softmax_stats_of<false>)(extent, logits, stats);
}

template <bool Plain>
void softmax_gradient_of(Extent extent, Logits logits, Tile all_stats, SoftmaxGradient job) {
  for_each_task(extent.rows, extent, [&](Index row) {
    const LogitRow<Plain> student(logits, row);
    const Row out(job.out, row);
    const float* stats = floats(all_stats, row);
    const float peak = stats[kPeak], log_sum = stats[kLogSum];
    const float constant = floats(job.coefficients, row)[0], linear = floats(job.coefficients, row)[1];
    const auto dense = [=](Vec z) INLINE_LAMBDA {
      const Vec logprob = (z - peak) - log_sum;
      return exp(logprob) * (constant + linear * logprob);
    };
    const auto overwrite = [&](float id, Vec value) {
      at_id(extent, id, [&](auto step) {
        Vec slope;
        student.load(step, slope);
        out.store(step, value * slope);
      });
    };
    sweep(0, extent.columns, [=](auto step) INLINE_LAMBDA {
      Vec slope;
      const Vec z = student.load(step, slope);
      out.store(step, dense(z) * slope);
    });
    overwrite(stats[kPeakIndex], dense(splat(peak)));
    for (Index i = 0; i < job.id_count; ++i) overwrite(floats(job.ids, row)[i], splat(floats(job.values, row)[i]));
  });
}

void softmax_gradient(Extent extent, Logits logits, Tile stats, SoftmaxGradient job) {
  (is_plain(logits) ? softmax_gradient_of<true> : softmax_gradient_of<false>)(extent, logits, stats, job);
}

// p log(p / q) - p + q, given r = log(p / q). It sums to the KL, and is never negative.
INLINE Vec excess(Vec p, Vec q, Vec r) { return abs(r) < kSmall ? p * exp_remainder(-r) : p * r - p + q; }

// The terms of one divergence at some columns of one row. The compiler drops what a caller leaves unused.
template <Kind K>
struct Terms {
  float peak, log_sum, teacher_peak, teacher_log_sum, beta, one_minus_beta;

  struct Values {
    Vec p, divergence, score;
  };

  // The gradient is the score itself for the forward KL, and otherwise p * (score - its mean under p).
  INLINE Values operator()(Vec z, Vec teacher_z) const {
    const Vec lp = (z - peak) - log_sum, lq = (teacher_z - teacher_peak) - teacher_log_sum;
    const Vec p = exp(lp), q = exp(lq), r = lp - lq;
    if constexpr (K == kReverseKL) return {p, excess(p, q, r), z - teacher_z};
    if constexpr (K == kForwardKL) return {p, excess(q, p, -r), abs(r) < kSmall ? q * (r + exp_remainder(r)) : p - q};
    const Vec bounded = clamp(r, -80, 80), ratio = exp(-bounded), m = beta * q + one_minus_beta * p;
    const Vec log_p_over_m = -log(one_minus_beta + beta * ratio, beta * expm1(-bounded, ratio));
    return {p, one_minus_beta * excess(p, m, log_p_over_m) + beta * excess(q, m, log_p_over_m - bounded), log_p_over_m};
  }
};

template <Kind K, class Source>
void find_normalisers(const Source student, const Source teacher, Index columns, float* stats) {
  const Index peak = peak_column(student, columns);
  const Softmax q = softmax_of(teacher, columns, peak_column(teacher, columns), kNoMean);
  const float teacher_at_peak = teacher.at(peak), pivot = student.at(peak) - teacher_at_peak;
  // The reverse KL's score needs no normaliser, so its centre comes with the student's.
  const Softmax p = softmax_of(student, columns, peak, [=](auto step, Vec z, Vec e) INLINE_LAMBDA {
    return K == kReverseKL ? e * ((z - teacher.load(step)) - pivot) : Vec{};
  });
  write_softmax(peak, p, stats);
  stats[kTeacherPeak] = q.peak;
  stats[kTeacherLogSum] = q.log_sum;
  stats[kTeacherAtPeak] = teacher_at_peak;
  stats[kCentre] = p.mean;
}

// One read of a row whose normalisers are known, to sum the divergence, write its gradient, or both.
template <Kind K, bool Sum, bool Write, class Source>
void sweep_divergence(const Source student, const Source teacher, Extent extent, const Divergence& job, Index row,
                      float* stats) {
  const Terms<K> terms{stats[kPeak],          stats[kLogSum],  stats[kTeacherPeak],
                       stats[kTeacherLogSum], float(job.beta), float(1 - job.beta)};
  const auto at_peak = terms(splat(stats[kPeak]), splat(stats[kTeacherAtPeak]));
  const Vec pivot = at_peak.score;
  const Row out(job.out, row);
  const float centre = stats[kCentre];
  const float upstream = Write ? *floats(job.upstream, row) * (K == kJSD ? terms.one_minus_beta : 1) : 0;
  const auto gradient = [=](auto here) INLINE_LAMBDA {
    return upstream * (K == kForwardKL ? here.score : here.p * ((here.score - pivot) - centre));
  };

  double totals[2] = {};
  sum_sweep(0, extent.columns, totals, [=](auto step, Vec* sums) INLINE_LAMBDA {
    Vec slope;
    const Vec z = student.load(step, slope);
    const auto here = terms(z, teacher.load(step));
    if (Sum) sums[0] += here.divergence;
    if (Sum && K == kJSD) sums[1] += here.p * (here.score - pivot);
    if (Write) out.store(step, gradient(here) * slope);
  });
  if (Sum) stats[kDivergence] = totals[0];
  if (Sum && K == kJSD) stats[kCentre] = totals[1];
  if (Write)
    at_id(extent, stats[kPeakIndex], [&](auto step) {
      Vec slope;
      student.load(step, slope);
      out.store(step, gradient(at_peak) * slope);
    });
}

template <Kind K, bool Plain>
void divergence_of(Extent extent, const Divergence& job, Tile all_stats) {
  for_each_task(extent.rows, extent, [&](Index row) {
    const LogitRow<Plain> student(job.student, row), teacher(job.teacher, row);
    float* stats = floats(all_stats, row);
    if (job.find_stats) find_normalisers<K>(student, teacher, extent.columns, stats);
    // A KL's value and gradient share one read. The JSD's gradient has to wait for its centre.
    if constexpr (K != kJSD)
      if (job.find_stats && job.out.data) return sweep_divergence<K, true, true>(student, teacher, extent, job, row, stats);
    if (job.find_stats) sweep_divergence<K, true, false>(student, teacher, extent, job, row, stats);
    if (job.out.data) sweep_divergence<K, false, true>(student, teacher, extent, job, row, stats);
  });
}

void divergence(Extent extent, Divergence job, Tile stats) {
  constexpr decltype(&divergence_of<kJSD, true>) kKernels[][2] = {
      {divergence_of<kReverseKL, false>, divergence_of<kReverseKL, true>},
      {divergence_of<kForwardKL, false>, divergence_of<kForwardKL, true>},
      {divergence_of<kJSD, false>, divergence_of<kJSD, true>}};
  kKernels[job.kind][is_plain(job.student) && is_plain(job.teacher)](extent, job, stats);
}

}  // namespace

const RowKernels OPDKERN_ROW_KERNELS = {softmax_stats, softmax_gradient, divergence, column_norms, draw_columns,
                                        take_columns,  scale_rows,       advantages, rectify};

}  // namespace opdkern
