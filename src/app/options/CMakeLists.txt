find_package(CLI11 REQUIRED)

millrace_layer(options
  SOURCES command_line.cc config_file.cc
  USES terminal)
target_link_libraries(millrace_options PRIVATE CLI11::CLI11)
target_compile_definitions(millrace_options PRIVATE MILLRACE_VERSION="${PROJECT_VERSION}")
