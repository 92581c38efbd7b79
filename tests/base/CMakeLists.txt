millrace_test(base SOURCES base_test.cc control_groups_test.cc)

# It needs the GNU linker's --wrap.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_subdirectory(macos)
endif()
