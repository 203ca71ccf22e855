// Statistics and gradients of rows of logits. docs/architecture.md derives the forms that avoid cancellation.
#include "simd.h"

namespace opdkern {
namespace {

// Stands in for minus infinity and fills spare lanes: it has no mass, and zero times it is zero.
constexpr float kFloor = -1e30f;

template <class Body>
void for_each_task(Index tasks, Extent extent, Body body) {
  [[maybe_unused]] const bool worth_threads = extent.rows * extent.columns > (1 << 14);
#pragma omp parallel for schedule(guided) num_threads(extent.threads) if (worth_threads)
  for (Index task = 0; task < tasks; ++task) body(task);
}

float* floats(Tile tile, Index row) { return (float*)tile.data + row * tile.stride; }

struct LogitRow {
  Row raw;
  float scale, cap, tanh_rate;

  LogitRow(Logits logits, Index row)
      : raw(logits.raw, row), scale(logits.scale), cap(logits.cap), tanh_rate(cap ? 2 * scale / cap : 0) {}

  // Also gives the logit's derivative by the raw value.
  template <class S>
  INLINE Vec load(S step, Vec& slope) const {
    const Vec x = raw.load(step);
    Vec z = x * scale;
    slope = splat(scale);
    if (cap != 0) {
      const Vec t = -abs(x * tanh_rate), e = exp(t), inverse = 1 / (1 + e);
      z = with_sign(abs(expm1(t, e) * inverse * cap), x);
      slope *= 4 * e * inverse * inverse;
    }
    return step.fill_spare(at_least(z, splat(kFloor)), kFloor);
  }
  template <class S>
  INLINE Vec load(S step) const {
    Vec unused;
    return load(step, unused);
  }
};

struct Softmax {
  float peak_index, peak, log_sum, entropy;
};

__attribute__((noinline)) Softmax softmax_of(const LogitRow row, Index columns) {
  Vec peaks = splat(kFloor);
  sweep(0, columns, [&](auto step) INLINE_LAMBDA { peaks = at_least(peaks, row.load(step)); });
  const float peak = largest(peaks);

  // The peak's own 1 stays out of the sum, which keeps a probability next to 1 exact.
  enum { kOthers, kTies, kMoment };
  double totals[3];
  Vec peak_columns{};
  sum_sweep(0, columns, totals, [&](auto step, Vec* sums) INLINE_LAMBDA {
    const Vec x = row.load(step) - peak, e = exp(x);
    sums[kOthers] += x == 0 ? Vec{} : e;
    sums[kTies] += x == 0 ? splat(1) : Vec{};
    sums[kMoment] += e * x;
    peak_columns = x == 0 ? step.fill_spare(step.columns(), 0) : peak_columns;
  });
  const double rest = totals[kOthers] + (totals[kTies] - 1), log_sum = __builtin_log1p(rest);
  return {largest(peak_columns), peak, float(log_sum), float(log_sum - totals[kMoment] / (1 + rest))};
}

void write_softmax(Softmax softmax, float* stats) {
  stats[kPeakIndex] = softmax.peak_index;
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

void softmax_stats(Extent extent, Logits logits, Tile stats) {
  for_each_task(extent.rows, extent,
                [&](Index row) { write_softmax(softmax_of({logits, row}, extent.columns), floats(stats, row)); });
}

void softmax_gradient(Extent extent, Logits logits, Tile all_stats, SoftmaxGradient job) {
  for_each_task(extent.rows, extent, [&](Index row) {
    const LogitRow student(logits, row);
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

template <Kind K>
void divergence_row(Extent extent, const Divergence& job, Index row, float* stats) {
  const LogitRow student(job.student, row), teacher(job.teacher, row);
  if (job.find_stats) {
    write_softmax(softmax_of(student, extent.columns), stats);
    const Softmax softmax = softmax_of(teacher, extent.columns);
    stats[kTeacherPeak] = softmax.peak;
    stats[kTeacherLogSum] = softmax.log_sum;
    at_id(extent, stats[kPeakIndex], [&](auto step) { stats[kTeacherAtPeak] = teacher.load(step)[0]; });
  }
  const Terms<K> terms{stats[kPeak],          stats[kLogSum],  stats[kTeacherPeak],
                       stats[kTeacherLogSum], float(job.beta), float(1 - job.beta)};
  const auto at_peak = terms(splat(stats[kPeak]), splat(stats[kTeacherAtPeak]));
  const Vec pivot = at_peak.score;
  if (job.find_stats) {
    double totals[2];
    sum_sweep(0, extent.columns, totals, [=](auto step, Vec* sums) INLINE_LAMBDA {
      const auto here = terms(student.load(step), teacher.load(step));
      sums[0] += here.divergence;
      if constexpr (K != kForwardKL) sums[1] += here.p * (here.score - pivot);
    });
    stats[kDivergence] = totals[0];
    stats[kCentre] = totals[1];
  }
  if (!job.out.data) return;

  const Row out(job.out, row);
  const float centre = stats[kCentre], upstream = *floats(job.upstream, row) * (K == kJSD ? terms.one_minus_beta : 1);
  const auto gradient = [=](auto here) INLINE_LAMBDA {
    return upstream * (K == kForwardKL ? here.score : here.p * ((here.score - pivot) - centre));
  };
  sweep(0, extent.columns, [=](auto step) INLINE_LAMBDA {
    Vec slope;
    const Vec z = student.load(step, slope);
    out.store(step, gradient(terms(z, teacher.load(step))) * slope);
  });
  at_id(extent, stats[kPeakIndex], [&](auto step) {
    Vec slope;
    student.load(step, slope);
    out.store(step, gradient(at_peak) * slope);
  });
}

void divergence(Extent extent, Divergence job, Tile stats) {
  const auto run = job.kind == kReverseKL   ? divergence_row<kReverseKL>
                   : job.kind == kForwardKL ? divergence_row<kForwardKL>
                                            : divergence_row<kJSD>;
  for_each_task(extent.rows, extent, [&](Index row) { run(extent, job, row, floats(stats, row)); });
}

void advantages(Extent extent, Advantages shared_job) {
  const Index segments = (extent.columns + shared_job.segment - 1) / shared_job.segment;
  for_each_task(extent.rows * segments, extent, [&](Index task) {
    const Advantages job = shared_job;  // a private copy stays in registers across the stores
    const Index row_start = task / segments * extent.columns, row_end = row_start + extent.columns;
    const Index begin = row_start + task % segments * job.segment;
    const Index end = begin + job.segment < row_end ? begin + job.segment : row_end;
    double totals[4];
    sum_sweep(begin, end, totals, [=](auto step, Vec* sums) INLINE_LAMBDA {
      Vec scored = step.fill_spare(splat(1), 0);
      if (job.mask) scored = __builtin_convertvector(widen(step.template load<Bytes>(job.mask)), Vec);
      const Vec gap = step.template load<Vec>(job.teacher_logprobs) - step.template load<Vec>(job.logprobs);
      const Vec raw = scored != 0 ? gap : Vec{};
      Vec regulated = raw;
      if (job.regulation == kClip) {
        regulated = clamp(raw, job.low, job.high);
        sums[2] += abs(raw - regulated) > 0 ? splat(1) : Vec{};
      } else if (job.regulation == kLogScale) {
        regulated = with_sign(log(1 + abs(raw), abs(raw)), raw);
      }
      step.store(job.out, regulated);
      sums[0] += raw;
      sums[1] += regulated;
      sums[3] += scored;
    });
    for (int i = 0; i < 4; ++i) job.sums[4 * task + i] = totals[i];
  });
}

void rectify(Extent extent, Rectification shared_job) {
  for_each_task(extent.rows, extent, [&](Index turn) {
    const Rectification job = shared_job;
    const Index begin = job.first_token[turn], end = begin + job.tokens[turn];
    const float alpha = job.alpha[turn], *weights = job.weights + turn * job.sources;
    sweep(begin, end, [=](auto step) INLINE_LAMBDA {
      Vec teacher = step.template load<Vec>(job.teacher_logprobs);
      const auto for_each_source = [=](auto body) INLINE_LAMBDA {
        for (Index i = 0; i < job.sources; ++i)
          if (weights[i] != 0) body(weights[i], step.template load<Vec>(job.cross_logprobs + i * extent.columns));
      };
      if (alpha != 0) {
        Vec top = splat(kFloor), aligned{};
        if (job.mixture) {
          for_each_source([&](float, Vec cross) INLINE_LAMBDA { top = at_least(top, cross); });
          for_each_source([&](float weight, Vec cross) INLINE_LAMBDA { aligned += weight * exp(cross - top); });
          aligned = top + log(aligned, aligned - 1);
        } else {
          for_each_source([&](float weight, Vec cross) INLINE_LAMBDA { aligned += weight * cross; });
        }
        teacher += alpha * (aligned - teacher);
      }
      step.store(job.out, teacher - step.template load<Vec>(job.logprobs));
    });
    for (Index i = end; i < job.first_token[turn + 1]; ++i) job.out[i] = 0;
  });
}

}  // namespace

const RowKernels OPDKERN_ROW_KERNELS = {softmax_stats, softmax_gradient, divergence, advantages, rectify};

}  // namespace opdkern
