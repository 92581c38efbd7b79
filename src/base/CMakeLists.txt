millrace_layer(base
  SOURCES error.cc file.cc host_memory.cc system.cc thread_pool.cc units.cc
  LIBRARIES fmt::fmt Threads::Threads)
