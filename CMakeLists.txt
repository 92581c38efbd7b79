cmake_minimum_required(VERSION 3.22)
project(millrace VERSION 0.1.0 LANGUAGES CXX)

option(MILLRACE_TESTS "Build the tests" OFF)
set(MILLRACE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# A fused multiply-add that the compiler chose would make a row's bits depend on which loop computed it.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(MILLRACE_SANITIZE)
  add_compile_options(-fsanitize=${MILLRACE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1)
  add_link_options(-fsanitize=${MILLRACE_SANITIZE})
endif()

include(cmake/layers.cmake)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

add_subdirectory(src/base)
add_subdirectory(src/checkpoint)
add_subdirectory(src/text)

if(MILLRACE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
