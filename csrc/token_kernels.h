// Kernels on one number a token: regulated advantages and rectified gaps.
#pragma once

#include "simd.h"

namespace opdkern {
namespace {

void advantages(Extent extent, Advantages shared_job) {
  const Index segments = (extent.columns + shared_job.segment - 1) / shared_job.segment;
  for_each_task(extent.rows * segments, extent, [&](Index task) {
    const Advantages job = shared_job;  // a private copy stays in registers across the stores
    const Index row_start = task / segments * extent.columns, row_end = row_start + extent.columns;
    const Index begin = row_start + task % segments * job.segment;
    const Index end = least(begin + job.segment, row_end);
    double totals[4] = {};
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
  double clipped = 0, scored = 0;
  for (Index row = 0; row < extent.rows; ++row) {
    double totals[4] = {};
    for (Index i = 0; i < 4 * segments; ++i) totals[i % 4] += shared_job.sums[4 * segments * row + i];
    shared_job.raw_means[row] = totals[3] ? totals[0] / totals[3] : 0;
    shared_job.means[row] = totals[3] ? totals[1] / totals[3] : 0;
    clipped += totals[2], scored += totals[3];
  }
  *shared_job.clip_fraction = scored ? clipped / scored : 0;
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
}  // namespace opdkern
