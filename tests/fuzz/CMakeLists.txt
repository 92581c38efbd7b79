add_library(fuzz_targets STATIC file_targets.cc text_targets.cc)
target_link_libraries(fuzz_targets PUBLIC millrace_options millrace_server millrace_synth test_support)
target_compile_options(fuzz_targets PRIVATE -O0)

millrace_test(fuzz SOURCES replay_test.cc LIBRARIES fuzz_targets)

# Only scripts/fuzz builds it, with Clang.
add_executable(millrace-fuzz EXCLUDE_FROM_ALL fuzzer.cc)
target_link_libraries(millrace-fuzz PRIVATE fuzz_targets)
target_link_options(millrace-fuzz PRIVATE -fsanitize=fuzzer)
