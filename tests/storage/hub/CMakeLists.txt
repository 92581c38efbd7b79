millrace_test(hub hub_test.cc)

# The Python tests run this against a loopback Hub.
add_executable(hub_driver hub_driver.cc)
target_link_libraries(hub_driver PRIVATE millrace_hub)
