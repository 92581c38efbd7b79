cmake_minimum_required(VERSION 3.22)
project(millrace VERSION 0.1.0 LANGUAGES CXX)

option(MILLRACE_TESTS "Build the tests and the benchmark of the targets" OFF)
set(MILLRACE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# Each layer compiles as one file, which takes less than half the time. So its files' private names must differ.
option(CMAKE_UNITY_BUILD "Compile each layer as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# A fused multiply-add that the compiler chose would make a row's bits depend on which loop computed it.
set(cxx_options -ffp-contract=off -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND cxx_options -Wno-subobject-linkage)  # It takes the included sources for headers.
endif()
if(MILLRACE_SANITIZE)
  # Optimizing instrumented code doubles the time to compile it. The tests spend too little time in these to repay it.
  set(seldom_run apis cli doctor engine http hub options removal server setup terminal)
  list(TRANSFORM seldom_run PREPEND millrace_)
  list(APPEND seldom_run millrace-bench)
  list(JOIN seldom_run "$<SEMICOLON>" seldom_run)
  list(APPEND cxx_options -fsanitize=${MILLRACE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1
    "$<IF:$<IN_LIST:$<TARGET_PROPERTY:NAME>,${seldom_run}>,$<IF:$<CXX_COMPILER_ID:GNU>,-Og,-O0>,-O1>")
  add_link_options(-fsanitize=${MILLRACE_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")
# The build type Quick is for checks whose time goes to compiling. It optimizes only the arithmetic.
add_compile_options("$<$<AND:$<CONFIG:Quick>,$<IN_LIST:$<TARGET_PROPERTY:NAME>,millrace_compute;backend_rig>>:-O2>")

include(cmake/cuda.cmake)
include(cmake/layers.cmake)
include(cmake/program.cmake)
include(cmake/vulkan.cmake)
include(cmake/xgrammar.cmake)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

# Each uses only those before it.
foreach(layer
    base
    storage/checkpoint storage/hub storage/formats storage/drives storage/inventory storage/reading
    compute compute/vulkan compute/hosts compute/executor
    model
    engine/text engine/images engine/grammar engine/drafts engine/prefixes engine engine/replies
    install/placement install/packing install/setup install/doctor install/removal install/upgrade
    measure/synth measure/emulation measure
    app/http app/apis app/server app/terminal app/options app/cli)
  add_subdirectory(src/${layer})
endforeach()
include(cmake/install.cmake)

if(MILLRACE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
