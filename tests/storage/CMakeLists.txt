millrace_test(storage
  SOURCES
    checkpoint/catalogue_test.cc checkpoint/config_test.cc hub/hub_test.cc reading/drive_test.cc reading/policy_test.cc
    reading/rig.cc reading/routes_test.cc reading/scale_codec_test.cc reading/scheduler_test.cc reading/stream_test.cc
    reading/usage_counts_test.cc
  LIBRARIES cache_study)

# The Python tests run this against a loopback Hub.
add_executable(hub_driver hub/hub_driver.cc)
target_compile_options(hub_driver PRIVATE -O0)
target_link_libraries(hub_driver PRIVATE millrace_hub)
