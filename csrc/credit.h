// AlignOPSD's span credit, for both the CPU loop and the CUDA kernel. docs/span-credit.md gives the formulas.
// A trajectory takes three phases: read each turn's tokens, allocate among the turns, write each turn's tokens.
#pragma once

#include <math.h>

#include <cstdint>

#ifdef __CUDACC__
#define SHARED __host__ __device__ inline
#else
#define SHARED inline
#endif

namespace opdkern {

enum Cut : std::uint8_t { kNoCut, kSemantic, kGuided, kForced };

struct Credit {
  std::int64_t trajectories;
  // A trajectory owns turns [first_turn[i], first_turn[i + 1]). A turn owns entries [first_token[u], first_token[u + 1]),
  // of which the first tokens[u] are real and the rest padding.
  const std::int64_t *first_turn, *first_token, *tokens;
  const float *gaps, *advantages, *residual;
  // A turn whose priority is above *threshold may start a span. NaN is undefined; with no priorities there is one span.
  const float *priority, *threshold, *distance;
  float theta_min;
  int min_span, max_span;
  double tau, density_min, density_max, eta;

  float *token_advantages, *evidence, *span_share, *turn_share, *raw_density, *density, *turn_weight;
  std::uint8_t* cuts;
};

// The part of a turn's summed gap that falls to one of several lanes.
SHARED float gap_sum(const Credit& job, std::int64_t turn, int lane, int lanes) {
  const float* gaps = job.gaps + job.first_token[turn];
  const std::int64_t tokens = job.tokens[turn];
  float sum = 0;
#ifdef _OPENMP
#pragma omp simd reduction(+ : sum)
#endif
  for (std::int64_t i = lane; i < tokens; i += lanes) sum += gaps[i];
  return sum;
}

SHARED void set_evidence(const Credit& job, std::int64_t trajectory, std::int64_t turn, float sum) {
  const float advantage = job.advantages[trajectory];
  job.evidence[turn] = ((advantage > 0) - (advantage < 0)) * sum / job.tokens[turn];
  job.cuts[turn] = kNoCut;
}

// The first turn in [first, last] with the largest defined value, or -1.
SHARED std::int64_t first_largest(const float* values, std::int64_t first, std::int64_t last) {
  std::int64_t best = -1;
  for (std::int64_t turn = first; turn <= last; ++turn)
    if (values[turn] == values[turn] && (best < 0 || values[turn] > values[best])) best = turn;
  return best;
}

SHARED std::int64_t span_end(const Credit& job, std::int64_t start, std::int64_t end) {
  while (++start < end && job.cuts[start] == kNoCut) {
  }
  return start;
}

// A cut rules out only turns of its own span, so splitting the leftmost span first equals visiting turns by priority.
SHARED void place_cuts(const Credit& job, std::int64_t start, std::int64_t end) {
  while (start < end) {
    const std::int64_t stop = span_end(job, start, end), first = start + job.min_span, last = stop - job.min_span;
    const std::int64_t semantic = first_largest(job.priority, first, last);
    if (semantic >= 0 && job.priority[semantic] > *job.threshold) {
      job.cuts[semantic] = kSemantic;
    } else if (stop - start > job.max_span) {
      const std::int64_t guided = first_largest(job.distance, first, last);
      if (guided >= 0 && job.distance[guided] >= job.theta_min)
        job.cuts[guided] = kGuided;
      else
        job.cuts[(start + stop) / 2] = kForced;
    } else {
      start = stop;
    }
  }
}

SHARED double mean_evidence(const Credit& job, std::int64_t start, std::int64_t stop) {
  double sum = 0;
  for (std::int64_t turn = start; turn < stop; ++turn) sum += job.evidence[turn];
  return sum / (stop - start);
}

SHARED double token_count(const Credit& job, std::int64_t start, std::int64_t stop) {
  double count = 0;
  for (std::int64_t turn = start; turn < stop; ++turn) count += job.tokens[turn];
  return count;
}

SHARED void share_within_span(const Credit& job, std::int64_t start, std::int64_t stop) {
  double top = -INFINITY, total = 0;
  for (std::int64_t turn = start; turn < stop; ++turn) top = fmax(top, (double)job.evidence[turn]);
  for (std::int64_t turn = start; turn < stop; ++turn)
    total += job.turn_share[turn] = job.tokens[turn] * exp((job.evidence[turn] - top) / job.tau);
  for (std::int64_t turn = start; turn < stop; ++turn) job.turn_share[turn] /= total;
}

SHARED void share_among_spans(const Credit& job, std::int64_t begin, std::int64_t end, double tokens) {
  double top = -INFINITY, total = 0;
  for (std::int64_t start = begin; start < end; start = span_end(job, start, end))
    top = fmax(top, mean_evidence(job, start, span_end(job, start, end)));
  for (std::int64_t start = begin, stop; start < end; start = stop) {
    stop = span_end(job, start, end);
    share_within_span(job, start, stop);
    const float mass = token_count(job, start, stop) * exp((mean_evidence(job, start, stop) - top) / job.tau);
    for (std::int64_t turn = start; turn < stop; ++turn) job.span_share[turn] = mass;
    total += mass;
  }
  for (std::int64_t turn = begin; turn < end; ++turn) {
    job.span_share[turn] /= total;
    job.raw_density[turn] = tokens * job.span_share[turn] * job.turn_share[turn] / job.tokens[turn];
  }
}

SHARED double clipped_density(const Credit& job, double density) {
  return fmin(fmax(density, job.density_min), job.density_max);
}

// The shift after which the clipped densities spend exactly the trajectory's tokens. What they spend is piecewise linear
// in the shift, so Newton's step is exact on the right piece; a step that would leave the bracket bisects it instead.
SHARED double projection_shift(const Credit& job, std::int64_t begin, std::int64_t end, double tokens) {
  double low = -1, high = tokens, shift = 0;
  for (int step = 0; step < 200; ++step) {
    double surplus = -tokens, free_tokens = 0;
    for (std::int64_t turn = begin; turn < end; ++turn) {
      const double shifted = job.raw_density[turn] - shift, density = clipped_density(job, shifted);
      surplus += job.tokens[turn] * density;
      if (density == shifted) free_tokens += job.tokens[turn];
    }
    if (!(fabs(surplus) > 1e-12 * tokens)) break;
    (surplus > 0 ? low : high) = shift;
    const double newton = shift + surplus / fmax(free_tokens, 1e-30);
    shift = low < newton && newton < high ? newton : (low + high) / 2;
  }
  return shift;
}

SHARED void allocate(const Credit& job, std::int64_t trajectory) {
  const std::int64_t begin = job.first_turn[trajectory], end = job.first_turn[trajectory + 1];
  const double tokens = token_count(job, begin, end);
  if (job.priority) place_cuts(job, begin, end);
  share_among_spans(job, begin, end, tokens);
  const double shift = projection_shift(job, begin, end, tokens);
  for (std::int64_t turn = begin; turn < end; ++turn) {
    const double density = clipped_density(job, job.raw_density[turn] - shift);
    job.density[turn] = density;
    job.turn_weight[turn] = 1 - job.eta + job.eta * density;
  }
}

SHARED void write_advantages(const Credit& job, std::int64_t trajectory, std::int64_t turn, int lane, int lanes) {
  const float advantage = job.advantages[trajectory] * job.turn_weight[turn] + job.residual[turn];
  float* out = job.token_advantages + job.first_token[turn];
  const std::int64_t tokens = job.tokens[turn], entries = job.first_token[turn + 1] - job.first_token[turn];
  for (std::int64_t i = lane; i < tokens; i += lanes) out[i] = advantage;
  for (std::int64_t i = tokens + lane; i < entries; i += lanes) out[i] = 0;
}

// Launches on that device and stream. Returns CUDA's error, or null.
const char* launch_span_credit(const Credit& job, int device, std::uintptr_t stream);

}  // namespace opdkern
