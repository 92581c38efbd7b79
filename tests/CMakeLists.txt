find_package(GTest REQUIRED)

add_library(test_support STATIC support/faulty_disk.cc support/files.cc)
target_include_directories(test_support PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(test_support PRIVATE MILLRACE_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(test_support PUBLIC millrace_base GTest::gmock GTest::gtest GTest::gtest_main)

add_library(backend_support STATIC support/backends.cc support/fake_gpu.cc support/fake_link.cc support/tables.cc)
target_link_libraries(backend_support PUBLIC millrace_compute test_support)

add_library(model_support STATIC support/checkpoints.cc support/loaded_model.cc)
target_link_libraries(model_support PUBLIC millrace_emulation millrace_model millrace_synth backend_support)

include(GoogleTest)

# millrace_test(NAME SOURCE... [USES LAYER...]) builds NAME_test, which sees those layers, or else the one of its name.
function(millrace_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" USES)
  if(NOT arg_USES)
    set(arg_USES ${name})
  endif()
  list(TRANSFORM arg_USES PREPEND millrace_)
  add_executable(${name}_test ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name}_test PRIVATE ${arg_USES} test_support)
  # The time goes to the code under test, so optimizing the tests would only slow the build.
  target_compile_options(${name}_test PRIVATE -O0)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 900)
endfunction()

add_subdirectory(base)
add_subdirectory(storage/checkpoint)
add_subdirectory(engine/text)
add_subdirectory(compute)
# The emulator switches stacks in a way that only Linux still offers, and that sanitizers cannot follow.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT MILLRACE_SANITIZE)
  add_subdirectory(compute/cuda)
endif()
# It needs the GNU linker's --wrap.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_subdirectory(base/macos)
endif()
add_subdirectory(storage/hub)
add_subdirectory(storage/reading)
add_subdirectory(install/placement)
add_subdirectory(install/packing)
add_subdirectory(model)
add_subdirectory(engine/drafts)
add_subdirectory(engine)
add_subdirectory(histories)
add_subdirectory(measure)
add_subdirectory(fuzz)
