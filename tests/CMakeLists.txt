find_package(GTest REQUIRED)

add_library(test_support STATIC support/faulty_disk.cc support/files.cc)
target_include_directories(test_support PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(test_support PRIVATE MILLRACE_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(test_support PUBLIC millrace_base GTest::gmock GTest::gtest GTest::gtest_main)

add_library(backend_support STATIC support/backends.cc support/fake_gpu.cc support/fake_link.cc support/tables.cc)
target_link_libraries(backend_support PUBLIC millrace_vulkan test_support)

add_library(model_support STATIC support/checkpoints.cc support/loaded_model.cc)
target_link_libraries(model_support PUBLIC millrace_emulation millrace_model millrace_synth backend_support)

include(GoogleTest)

# millrace_test(NAME SOURCES ... [LIBRARIES ...]) builds NAME_test. Each part has one such program, compiled as one file,
# because reading GoogleTest's and the library's headers takes longer than compiling most files of tests.
function(millrace_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} test_support)
  # The time goes to the code under test, so optimizing the tests would only slow the build.
  target_compile_options(${name}_test PRIVATE -O0)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 900)
endfunction()

# CTest starts the tests in this order, so the parts with the longest ones come first.
foreach(part install measure model engine compute storage base fuzz)
  add_subdirectory(${part})
endforeach()
