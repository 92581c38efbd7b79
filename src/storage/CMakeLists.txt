millrace_layer(storage
  SOURCES buffer_pool.cc drive.cc expert_stream.cc pread_drive.cc range_reader.cc read_scheduler.cc weight_map.cc
  USES checkpoint)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  pkg_check_modules(URING REQUIRED IMPORTED_TARGET liburing)
  target_sources(millrace_storage PRIVATE uring_drive.cc)
  target_link_libraries(millrace_storage PRIVATE PkgConfig::URING)
endif()
