millrace_layer(drives
  SOURCES drive.cc
  USES base)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  pkg_check_modules(URING REQUIRED IMPORTED_TARGET liburing)
  target_sources(millrace_drives PRIVATE uring_drive.cc)
  target_link_libraries(millrace_drives PRIVATE PkgConfig::URING)
endif()
