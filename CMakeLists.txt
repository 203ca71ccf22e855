cmake_minimum_required(VERSION 3.24)
project(opdkern LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
string(APPEND CMAKE_CXX_FLAGS " -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-trapping-math")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Linked by name and never bundled: torch is imported first, so both use its runtime and one thread pool.
find_package(OpenMP)
set(openmp $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

pybind11_add_module(_native NO_EXTRAS csrc/module.cpp)
target_link_libraries(_native PRIVATE ${openmp})

# Each source is compiled once for each instruction set, with a macro that names what it exports.
function(add_kernels source macro name)
  add_library(${name} OBJECT ${source})
  target_compile_definitions(${name} PRIVATE ${macro}=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE ${openmp})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

set(rows csrc/rows.cpp OPDKERN_ROW_KERNELS)
set(product csrc/product/matmul.cpp OPDKERN_MULTIPLY)
add_kernels(${rows} baseline_kernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mno-avx512f)  # whatever -march the user gives: the sources go by these macros
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_kernels(${rows} avx2_kernels ${avx2})
  add_kernels(${rows} avx512_kernels ${avx512})
  add_kernels(${product} multiply_avx2 ${avx2})
  add_kernels(${product} multiply_avx512_bf16 ${avx512} -mavx512bf16)
endif()

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  find_package(CUDAToolkit 12)
endif()
if(CUDAToolkit_FOUND)
  # Machine code for Ampere and Hopper, and PTX that the driver compiles for anything later.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  pybind11_add_module(_cuda NO_EXTRAS csrc/cuda_module.cpp csrc/credit.cu)
endif()
