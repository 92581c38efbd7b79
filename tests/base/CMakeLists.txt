millrace_test(base SOURCES base_test.cc control_groups_test.cc)

# Sanitizers and QEMU have their own use for the address space, which it limits.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT MILLRACE_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  target_sources(base_test PRIVATE refused_threads_test.cc)
endif()

# It needs the GNU linker's --wrap.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_subdirectory(macos)
endif()
