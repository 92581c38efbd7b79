millrace_layer(base
  SOURCES
    control_groups.cc
    error.cc
    file.cc
    file_lock.cc
    host_memory.cc
    system.cc
    thread_pool.cc
    timeline.cc
    units.cc
    work_queue.cc
  LIBRARIES fmt::fmt Threads::Threads)

if(APPLE)
  target_sources(millrace_base PRIVATE platform_macos.cc)
else()
  target_sources(millrace_base PRIVATE platform_linux.cc)
endif()
