// Reads rows of logits from a tile of raw values.
#pragma once

#include "simd.h"

namespace opdkern {
namespace {

float* floats(Tile tile, Index row) { return (float*)tile.data + row * tile.stride; }

bool is_plain(Logits logits) { return !logits.raw.bf16 && logits.cap == 0; }

// `Plain` rows, the usual kind, are compiled without the branches for bf16 and the cap.
template <bool Plain>
struct LogitRow {
  Row raw;
  bool capped;
  float scale, cap, tanh_rate;

  LogitRow(Logits logits, Index row)
      : raw(logits.raw, row), capped(logits.cap != 0), scale(logits.scale), cap(logits.cap),
        tanh_rate(capped ? 2 * scale / cap : 0) {}

  // Also gives the logit's derivative by the raw value.
  template <class S>
  INLINE Vec load(S step, Vec& slope) const {
    const Vec x = Plain ? step.template load<Vec>((float*)raw.data) : raw.load(step);
    Vec z = x * scale;
    slope = splat(scale);
    if (!Plain && capped) {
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
  float at(Index column) const { return load(Step<true>{column, 1})[0]; }
};

}  // namespace
}  // namespace opdkern
