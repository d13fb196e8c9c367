cmake_minimum_required(VERSION 3.26)
project(vllm_logits LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

# SKBUILD_SABI_COMPONENT is set from Python 3.12 on, where the wheel uses the stable ABI.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
# torch has already loaded libgomp, so the kernel runs on torch's own threads. Threads of ours
# would compete with those, which spin for a while after each operation.
find_package(OpenMP REQUIRED)

# NOMINSIZE: nanobind optimises for size by default, which would slow the sweeps.
# Never add -ffast-math: the kernel relies on infinities and NaN.
nanobind_add_module(_native STABLE_ABI NOMINSIZE
  csrc/module.cpp csrc/reduce.cpp csrc/gather.cpp csrc/draw.cpp csrc/pool.cpp
  csrc/multiply.cpp csrc/isa.cpp csrc/isa_portable.cpp)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
target_compile_options(_native PRIVATE -Wall -Wextra)

# Only these two files are built for newer CPUs, so the module loads on any x86-64.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_native PRIVATE csrc/isa_avx2.cpp csrc/isa_avx512.cpp)
  set_source_files_properties(csrc/isa_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  # GCC 12 warns, wrongly, about its own AVX-512 headers.
  set_source_files_properties(csrc/isa_avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
endif()

install(TARGETS _native LIBRARY DESTINATION vllm_logits/compute/kernels)
