# The CUDA backend, kernels included, built for the CPU. Its objects come before the real ones, which go unused.
add_library(emulated_cuda OBJECT ${MILLRACE_CUDA_SOURCES} emulator/threads.cc)
set_source_files_properties(${MILLRACE_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
# nvcc compiles each file of kernels alone, so their private names may be the same.
set(kernel_sources ${MILLRACE_CUDA_SOURCES})
list(FILTER kernel_sources INCLUDE REGEX "[.]cu$")
set_source_files_properties(${kernel_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(emulated_cuda BEFORE PUBLIC emulator)
# A fortified longjmp refuses to change stacks.
target_compile_options(emulated_cuda PRIVATE -U_FORTIFY_SOURCE -fno-strict-aliasing -Wno-unknown-pragmas)
target_link_libraries(emulated_cuda PUBLIC millrace_compute)

add_executable(emulated_cuda_test machine_test.cc)
target_compile_options(emulated_cuda_test PRIVATE -O0)
target_link_libraries(emulated_cuda_test PRIVATE emulated_cuda operation_tests)
gtest_discover_tests(emulated_cuda_test
  DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_FILTER *Cuda* TEST_PREFIX emulated. PROPERTIES TIMEOUT 900)

if(MILLRACE_HAS_CUDA)
  # For scripts/benchmark gpu-logits.
  add_executable(millrace-with-pinning-limit "${PROJECT_SOURCE_DIR}/src/app/cli/main.cc" pinning_limit.cc)
  target_link_libraries(millrace-with-pinning-limit PRIVATE millrace_cli CUDA::cudart_static)
  target_link_options(millrace-with-pinning-limit PRIVATE LINKER:--wrap=cudaHostRegister,--wrap=cudaHostUnregister)
endif()
