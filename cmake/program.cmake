# millrace_program(SOURCES ... [LIBRARIES ...]) builds the program at the top of the build folder.
#
# The target millrace-next links it again as next/millrace, so that `millrace upgrade` never has a linker write over the
# program in use. Released programs ask for those two names.
function(millrace_program)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" "SOURCES;LIBRARIES")
  add_executable(millrace ${arg_SOURCES})
  add_executable(millrace-next EXCLUDE_FROM_ALL ${arg_SOURCES})
  target_link_libraries(millrace PRIVATE ${arg_LIBRARIES})
  target_link_libraries(millrace-next PRIVATE ${arg_LIBRARIES})
  if(TARGET millrace-mpi)
    add_dependencies(millrace millrace-mpi)
    add_dependencies(millrace-next millrace-mpi)
  endif()
  set_target_properties(millrace PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  set_target_properties(millrace-next PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/next")
  # Either can then be installed as it is, and still find libraries in unusual places.
  set_target_properties(millrace millrace-next PROPERTIES
    OUTPUT_NAME millrace BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()
