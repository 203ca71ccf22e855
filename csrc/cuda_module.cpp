// The binding of the CUDA kernels: a module of its own, which a machine without CUDA never loads.
#include <stdexcept>
#include <string>

#include "credit_binding.h"

PYBIND11_MODULE(_cuda, module) {
  module.def(
      "span_credit",
      [](const opdkern::CreditArgs& args, int device, std::uintptr_t stream) {
        if (const char* error = opdkern::launch_span_credit(opdkern::credit(args), device, stream))
          throw std::runtime_error(std::string("span credit did not launch: ") + error);
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());
}
