# Sets MILLRACE_HAS_CUDA, and enables the language if so.
set(MILLRACE_CUDA AUTO CACHE STRING "Build the CUDA backend: AUTO (if CUDA 12 or later is installed), ON or OFF")

set(MILLRACE_HAS_CUDA OFF)
if(MILLRACE_CUDA)
  find_package(CUDAToolkit 12 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    # The toolkit's compiler is often off the path, and may refuse the host's.
    set(ENV{PATH} "${CUDAToolkit_BIN_DIR}:$ENV{PATH}")
    include(CheckLanguage)
    check_language(CUDA)
  endif()
  if(CUDAToolkit_FOUND AND CMAKE_CUDA_COMPILER)
    set(MILLRACE_HAS_CUDA ON)
  elseif(NOT MILLRACE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "No working nvcc of CUDA 12 or later was found; set CUDAToolkit_ROOT, or -DMILLRACE_CUDA=OFF")
  endif()
endif()

if(MILLRACE_HAS_CUDA)
  # The RTX 30, 40 and 50 series are sm_86, sm_89 and sm_120. For later cards the driver compiles sm_90's PTX, which it
  # refuses if it is older than the toolkit.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND CMAKE_CUDA_ARCHITECTURES 120-real)
    endif()
  endif()
  # The static runtime looks for the driver only when it is called, so the program starts without one.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  # CMake before 3.25.2 does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false>")
endif()
message(STATUS "CUDA backend: ${MILLRACE_HAS_CUDA}")
