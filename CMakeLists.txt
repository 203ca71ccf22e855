cmake_minimum_required(VERSION 3.24)
project(opdkern LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-trapping-math)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Linked by name and never bundled: torch is imported first, so both use its runtime and one thread pool.
find_package(OpenMP)
if(OpenMP_CXX_FOUND)
  link_libraries(OpenMP::OpenMP_CXX)
endif()

pybind11_add_module(_native NO_EXTRAS csrc/module.cpp)

# The row kernels have one source, compiled once for each instruction set.
function(add_row_kernels isa)
  add_library(rows_${isa} OBJECT csrc/rows.cpp)
  target_compile_definitions(rows_${isa} PRIVATE OPDKERN_ROW_KERNELS=${isa}_kernels)
  target_compile_options(rows_${isa} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE rows_${isa})
endfunction()

add_row_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_row_kernels(avx2 -mavx2 -mfma)
  add_row_kernels(avx512 ${avx512})
  target_sources(_native PRIVATE csrc/matmul.cpp)
  set_source_files_properties(csrc/matmul.cpp PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512bf16")
endif()
