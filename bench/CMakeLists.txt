# A library, because the cache's tests assert the same figures.
add_library(cache_study STATIC cache_study.cc route_figures.cc)
target_include_directories(cache_study PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(cache_study PUBLIC millrace_measure)

add_executable(millrace-bench
  cache.cc cpu_kernels.cc demo_drafts.cc gpu_bench.cc grammar.cc main.cc packed_scales.cc packed_sizes.cc
  selection.cc slice.cc tower.cc vulkan_kernels.cc)
set_source_files_properties(gpu_bench.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(millrace-bench PRIVATE cache_study millrace_measure millrace_packing)
set_target_properties(millrace-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

if(MILLRACE_HAS_CUDA AND TARGET CUDA::cublas)
  target_sources(millrace-bench PRIVATE gpu_kernels.cc)
  set_source_files_properties(gpu_kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_definitions(millrace-bench PRIVATE MILLRACE_HAS_CUBLAS)
  target_link_libraries(millrace-bench PRIVATE CUDA::cublas CUDA::cudart_static)
endif()

# scripts/build-ggml puts it there. A distribution's ggml is not built for this machine, so it is no baseline.
set(ggml_root "${PROJECT_BINARY_DIR}/ggml")
find_library(GGML_CPU_LIBRARY ggml-cpu PATHS "${ggml_root}/lib" NO_DEFAULT_PATH NO_CACHE)
find_library(GGML_BASE_LIBRARY ggml-base PATHS "${ggml_root}/lib" NO_DEFAULT_PATH NO_CACHE)
if(GGML_CPU_LIBRARY AND GGML_BASE_LIBRARY)
  target_sources(millrace-bench PRIVATE ggml_baseline.cc)
  target_compile_definitions(millrace-bench PRIVATE MILLRACE_HAS_GGML)
  target_include_directories(millrace-bench SYSTEM PRIVATE "${ggml_root}/include")
  target_link_libraries(millrace-bench PRIVATE ${GGML_CPU_LIBRARY} ${GGML_BASE_LIBRARY})
endif()
find_library(GGML_VULKAN_LIBRARY ggml-vulkan PATHS "${ggml_root}/lib" NO_DEFAULT_PATH NO_CACHE)
if(GGML_VULKAN_LIBRARY)
  target_compile_definitions(millrace-bench PRIVATE MILLRACE_HAS_GGML_VULKAN)
  target_link_libraries(millrace-bench PRIVATE ${GGML_VULKAN_LIBRARY})
endif()
