millrace_layer(storage
  SOURCES
    buffer_pool.cc
    cache_policy.cc
    drive.cc
    drive_meter.cc
    emulated_drive.cc
    emulated_striping.cc
    expert_stream.cc
    fetch.cc
    memory_drives.cc
    pread_drive.cc
    range_reader.cc
    read_ahead_advisor.cc
    read_counters.cc
    read_dispatcher.cc
    read_outcomes.cc
    read_scheduler.cc
    scale_codec.cc
    stored_map.cc
    stored_model.cc
    tile_reader.cc
    usage_counts.cc
  USES checkpoint hub)

add_subdirectory(downloads)
add_subdirectory(inventory)
add_subdirectory(packs)
add_subdirectory(placement)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  pkg_check_modules(URING REQUIRED IMPORTED_TARGET liburing)
  target_sources(millrace_storage PRIVATE uring_drive.cc)
  target_link_libraries(millrace_storage PRIVATE PkgConfig::URING)
endif()
