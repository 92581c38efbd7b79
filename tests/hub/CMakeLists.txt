millrace_test(hub hub_test.cc)

# test_hub.py runs this against a loopback Hub.
add_executable(hub_driver hub_driver.cc)
target_link_libraries(hub_driver PRIVATE millrace_hub)
