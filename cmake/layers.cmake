# millrace_layer(NAME SOURCES ... [USES ...] [LIBRARIES ...]) makes the current folder the library millrace_NAME.
#
# src/ is never on the include path. Each layer exports a folder that holds only a link to itself, so its headers can be
# included only in a layer that USES it, and an upward include fails the build.
function(millrace_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES;LIBRARIES")
  file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}/src" "${CMAKE_CURRENT_SOURCE_DIR}")
  set(include_root "${PROJECT_BINARY_DIR}/layers/${name}")
  get_filename_component(parent "${include_root}/${folder}" DIRECTORY)
  file(MAKE_DIRECTORY "${parent}")
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}" "${include_root}/${folder}" SYMBOLIC)

  list(TRANSFORM arg_USES PREPEND millrace_)
  add_library(millrace_${name} STATIC ${arg_SOURCES})
  target_include_directories(millrace_${name} PUBLIC "${include_root}")
  target_link_libraries(millrace_${name} PUBLIC ${arg_USES} ${arg_LIBRARIES})
endfunction()
