// The Python binding. It takes addresses and strides, and includes no torch header, so one build serves every torch.
// Only opdkern/kernels calls it, and answers for the arguments.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <new>
#include <string>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "credit_binding.h"
#include "kernels.h"

namespace py = pybind11;
using namespace opdkern;

namespace {

using Address = std::uintptr_t;
using TileArgs = std::tuple<Address, Index, bool>;
using LogitArgs = std::tuple<TileArgs, float, float>;
using ExtentArgs = std::tuple<Index, Index, Index, int>;
using OperandArgs = std::tuple<Address, Index, Index, Index, Address>;
using OutputArgs = std::tuple<Address, Index, Address>;

Tile tile(TileArgs x) { return {(void*)std::get<0>(x), std::get<1>(x), std::get<2>(x)}; }
Logits logits(LogitArgs x) { return {tile(std::get<0>(x)), std::get<1>(x), std::get<2>(x)}; }
Extent extent(ExtentArgs x) { return {std::get<0>(x), std::get<1>(x), std::get<2>(x), std::get<3>(x)}; }
[[maybe_unused]] Operand operand(OperandArgs x) {
  return {(const char*)std::get<0>(x), std::get<1>(x), std::get<2>(x), std::get<3>(x), (const Index*)std::get<4>(x)};
}
[[maybe_unused]] Output output(OutputArgs x) {
  return {(float*)std::get<0>(x), std::get<1>(x), (const Index*)std::get<2>(x)};
}

template <bool (*Kernel)(const Product&, int)>
void multiply(OperandArgs a, OperandArgs b, OutputArgs out, Index m, Index n, Index k, bool add, int threads) {
  if (!Kernel({operand(a), operand(b), output(out), m, n, k, add}, threads)) throw std::bad_alloc();
}

// The instruction sets that this processor runs, weakest first.
std::vector<std::pair<std::string, const RowKernels*>> instruction_sets() {
  std::vector<std::pair<std::string, const RowKernels*>> sets{{"baseline", &baseline_kernels}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.emplace_back("avx2", &avx2_kernels);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return sets;
  sets.emplace_back("avx512", &avx512_kernels);
  if (__builtin_cpu_supports("avx512bf16")) sets.emplace_back("avx512_bf16", &avx512_kernels);
#endif
  return sets;
}

void span_credit(const Credit& job, [[maybe_unused]] int threads) {
#pragma omp parallel for schedule(guided) num_threads(threads) if (job.trajectories > 8)
  for (Index trajectory = 0; trajectory < job.trajectories; ++trajectory) {
    const Index begin = job.first_turn[trajectory], end = job.first_turn[trajectory + 1];
    for (Index turn = begin; turn < end; ++turn) set_evidence(job, trajectory, turn, gap_sum(job, turn, 0, 1));
    allocate(job, trajectory);
    for (Index turn = begin; turn < end; ++turn) write_advantages(job, trajectory, turn, 0, 1);
  }
}

enum class Advice { kHugePages, kDiscard };

// Applies to the whole huge pages inside a buffer. Only a hint, so failure does not matter.
template <Advice A>
void advise([[maybe_unused]] Address begin, [[maybe_unused]] Index bytes) {
#ifdef __linux__
  constexpr Address kHugePage = 2 << 20;
  const Address first = (begin + kHugePage - 1) / kHugePage * kHugePage, last = (begin + bytes) / kHugePage * kHugePage;
  if (first < last) madvise((void*)first, last - first, A == Advice::kHugePages ? MADV_HUGEPAGE : MADV_DONTNEED);
#endif
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<RowKernels>(module, "RowKernels")
      .def(
          "softmax_stats",
          [](const RowKernels& self, ExtentArgs size, LogitArgs student, TileArgs stats) {
            self.softmax_stats(extent(size), logits(student), tile(stats));
          },
          without_gil)
      .def(
          "softmax_gradient",
          [](const RowKernels& self, ExtentArgs size, LogitArgs student, TileArgs stats, TileArgs coefficients,
             TileArgs ids, TileArgs values, Index id_count, TileArgs out) {
            self.softmax_gradient(extent(size), logits(student), tile(stats),
                                  {tile(coefficients), tile(ids), tile(values), tile(out), id_count});
          },
          without_gil)
      .def(
          "divergence",
          [](const RowKernels& self, ExtentArgs size, LogitArgs student, LogitArgs teacher, int kind, double beta,
             TileArgs stats, bool find_stats, TileArgs upstream, TileArgs out) {
            self.divergence(extent(size),
                            {logits(student), logits(teacher), kind, beta, find_stats, tile(upstream), tile(out)},
                            tile(stats));
          },
          without_gil)
      .def(
          "column_norms",
          [](const RowKernels& self, ExtentArgs size, LogitArgs student, Address offsets, Address out) {
            self.column_norms(extent(size), logits(student), (float*)offsets, (float*)out);
          },
          without_gil)
      .def(
          "draw_columns",
          [](const RowKernels& self, Index columns, std::array<Address, 4> at, float threshold, float least_chance) {
            return self.draw_columns(
                columns, {(float*)at[0], (float*)at[1], threshold, least_chance, (Index*)at[2], (float*)at[3]});
          },
          without_gil)
      .def(
          "take_columns",
          [](const RowKernels& self, ExtentArgs size, TileArgs source, Address ids, TileArgs out) {
            self.take_columns(extent(size), tile(source), (Index*)ids, tile(out));
          },
          without_gil)
      .def(
          "scale_rows",
          [](const RowKernels& self, ExtentArgs size, TileArgs source, Address ids, float factor, TileArgs out) {
            self.scale_rows(extent(size), tile(source), (Index*)ids, factor, tile(out));
          },
          without_gil)
      .def(
          "advantages",
          [](const RowKernels& self, ExtentArgs size, std::array<Address, 7> at, int regulation, float low,
             float high) {
            constexpr Index kSegment = 4096;  // tokens in a task, so that one long packed row is still spread out
            const Extent tokens = extent(size);
            std::vector<float> sums(4 * tokens.rows * ((tokens.columns + kSegment - 1) / kSegment));
            self.advantages(tokens, {(float*)at[0], (float*)at[1], (std::uint8_t*)at[2], (float*)at[3], sums.data(),
                                     (float*)at[4], (float*)at[5], (float*)at[6], kSegment, regulation, low, high});
          },
          without_gil)
      .def(
          "rectify",
          [](const RowKernels& self, ExtentArgs size, std::array<Address, 8> at, Index sources, bool mixture) {
            self.rectify(extent(size), {(Index*)at[0], (Index*)at[1], (float*)at[2], (float*)at[3], (float*)at[4],
                                        (float*)at[5], (float*)at[6], (float*)at[7], sources, mixture});
          },
          without_gil);

  module.def(
      "span_credit", [](const CreditArgs& args, int threads) { span_credit(credit(args), threads); }, without_gil);

#ifdef __x86_64__
  module.def("multiply_avx2", multiply<multiply_avx2>, without_gil);
  module.def("multiply_avx512_bf16", multiply<multiply_avx512_bf16>, without_gil);
#endif

  module.def("instruction_sets", instruction_sets, py::return_value_policy::reference);
  module.def("prefer_huge_pages", advise<Advice::kHugePages>);
  module.def("discard_pages", advise<Advice::kDiscard>);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
