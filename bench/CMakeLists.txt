# The tests assert the same figures.
add_library(cache_study STATIC cache_study.cc route_figures.cc)
target_include_directories(cache_study PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(cache_study PUBLIC millrace_measure)

add_library(bench_support STATIC accuracy.cc report.cc)
target_link_libraries(bench_support PUBLIC millrace_compute)

if(MILLRACE_HAS_CUDA AND TARGET CUDA::cublas)
  add_executable(millrace-gpu-targets gpu_bench.cc gpu_main.cc gpu_operations.cc gpu_product_targets.cc)
  target_link_libraries(millrace-gpu-targets PRIVATE bench_support CUDA::cublas CUDA::cudart_static)
  set_target_properties(millrace-gpu-targets PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
endif()

add_executable(millrace-targets
  cache_targets.cc draft_targets.cc kernel_targets.cc main.cc packed_targets.cc scale_targets.cc size_targets.cc
  slice_targets.cc)
target_link_libraries(millrace-targets PRIVATE bench_support cache_study millrace_measure millrace_packing)
set_target_properties(millrace-targets PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# scripts/build-ggml puts it there. A distribution's ggml is not built for this machine, so it is no baseline.
set(ggml_root "${PROJECT_BINARY_DIR}/ggml")
find_library(GGML_CPU_LIBRARY ggml-cpu PATHS "${ggml_root}/lib" NO_DEFAULT_PATH NO_CACHE)
find_library(GGML_BASE_LIBRARY ggml-base PATHS "${ggml_root}/lib" NO_DEFAULT_PATH NO_CACHE)
if(GGML_CPU_LIBRARY AND GGML_BASE_LIBRARY)
  target_sources(millrace-targets PRIVATE ggml_baseline.cc)
  target_compile_definitions(millrace-targets PRIVATE MILLRACE_HAS_GGML)
  target_include_directories(millrace-targets SYSTEM PRIVATE "${ggml_root}/include")
  target_link_libraries(millrace-targets PRIVATE ${GGML_CPU_LIBRARY} ${GGML_BASE_LIBRARY})
endif()
