// Span credit's arguments as Python passes them, to the CPU module and the CUDA one alike.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "credit.h"

namespace opdkern {

// Trajectories; the addresses of the inputs; the settings; the addresses of the outputs. All in the order of `Credit`.
using CreditArgs = std::tuple<std::int64_t, std::array<std::uintptr_t, 9>,
                              std::tuple<float, int, int, double, double, double, double>, std::array<std::uintptr_t, 8>>;

inline Credit credit(const CreditArgs& args) {
  const auto& [trajectories, in, settings, out] = args;
  const auto& [theta_min, min_span, max_span, tau, density_min, density_max, eta] = settings;
  using Counts = const std::int64_t*;
  using Floats = float*;
  return {trajectories,   Counts(in[0]),  Counts(in[1]),  Counts(in[2]),  Floats(in[3]),
          Floats(in[4]),  Floats(in[5]),  Floats(in[6]),  Floats(in[7]),  Floats(in[8]),
          theta_min,      min_span,       max_span,       tau,            density_min,
          density_max,    eta,            Floats(out[0]), Floats(out[1]), Floats(out[2]),
          Floats(out[3]), Floats(out[4]), Floats(out[5]), Floats(out[6]), (std::uint8_t*)out[7]};
}

}  // namespace opdkern
