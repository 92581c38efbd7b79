millrace_layer(hosts
  SOURCES dealer.cc holdings.cc host_group.cc network.cc share_plan.cc
  USES compute reading
  LIBRARIES ${CMAKE_DL_LIBS})

# A plugin, so that the program starts where MPI is not installed.
if(NOT CMAKE_CROSSCOMPILING)
  pkg_check_modules(MPI IMPORTED_TARGET ompi-c)
endif()
if(MPI_FOUND)
  add_library(millrace-mpi MODULE mpi_plugin.cc)
  target_compile_definitions(millrace-mpi PRIVATE OMPI_SKIP_MPICXX)
  target_link_libraries(millrace-mpi PRIVATE PkgConfig::MPI)
  set_target_properties(millrace-mpi PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS millrace-mpi LIBRARY DESTINATION lib/millrace)
endif()
