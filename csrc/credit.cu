// Span credit on a GPU: a block for each trajectory, and a warp for each turn's tokens.
#include <cuda_runtime.h>

#include "credit.h"

namespace opdkern {
namespace {

constexpr int kWarp = 32, kWarps = 16;

__global__ void __launch_bounds__(kWarp * kWarps) span_credit_kernel(const Credit job) {
  const std::int64_t trajectory = blockIdx.x, end = job.first_turn[trajectory + 1];
  const std::int64_t first = job.first_turn[trajectory] + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  for (std::int64_t turn = first; turn < end; turn += kWarps) {
    float sum = gap_sum(job, turn, lane, kWarp);
    for (int offset = kWarp / 2; offset > 0; offset /= 2) sum += __shfl_down_sync(0xffffffffu, sum, offset);
    if (lane == 0) set_evidence(job, trajectory, turn, sum);
  }
  __syncthreads();
  if (threadIdx.x == 0) allocate(job, trajectory);
  __syncthreads();
  for (std::int64_t turn = first; turn < end; turn += kWarps) write_advantages(job, trajectory, turn, lane, kWarp);
}

}  // namespace

const char* launch_span_credit(const Credit& job, int device, std::uintptr_t stream) {
  int previous = device;
  cudaError_t error = cudaGetDevice(&previous);
  if (error == cudaSuccess) error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    span_credit_kernel<<<unsigned(job.trajectories), kWarp * kWarps, 0, (cudaStream_t)stream>>>(job);
    error = cudaGetLastError();
    if (previous != device) cudaSetDevice(previous);
  }
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace opdkern
