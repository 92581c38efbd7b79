# xgrammar is the one library that no system packages, so it is built from the source archive on PyPI.
set(MILLRACE_XGRAMMAR_ARCHIVE "" CACHE FILEPATH "xgrammar's source archive, for a build without the network")

set(requirement "${CMAKE_CURRENT_LIST_DIR}/xgrammar-requirement.txt")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${requirement}")
file(READ "${requirement}" pin)
string(REGEX MATCH "==([0-9.]+) --hash=sha256:([0-9a-f]+)" pin "${pin}")
set(xgrammar_name "xgrammar-${CMAKE_MATCH_1}")
set(xgrammar_sha256 "${CMAKE_MATCH_2}")

# All build folders share one copy.
set(downloads "${PROJECT_SOURCE_DIR}/build-downloads")
set(xgrammar_folder "${downloads}/${xgrammar_name}")

function(unpack_xgrammar)
  file(LOCK "${downloads}" DIRECTORY GUARD FUNCTION)
  if(EXISTS "${xgrammar_folder}")
    return()
  endif()
  set(scratch "${downloads}/scratch")
  file(REMOVE_RECURSE "${scratch}")
  set(archive "${MILLRACE_XGRAMMAR_ARCHIVE}")
  if(NOT archive)
    message(NOTICE "Fetching ${xgrammar_name} with pip")
    set(archive "${scratch}/${xgrammar_name}.tar.gz")
    execute_process(COMMAND python3 -m venv "${scratch}/venv")
    execute_process(COMMAND "${scratch}/venv/bin/python" -m pip download --quiet --disable-pip-version-check --no-deps
      --no-binary xgrammar --require-hashes --requirement "${requirement}" --dest "${scratch}")
  endif()
  if(EXISTS "${archive}")
    file(SHA256 "${archive}" sha256)
  endif()
  if(NOT sha256 STREQUAL xgrammar_sha256)
    message(FATAL_ERROR "${xgrammar_name}.tar.gz could not be fetched, or is another file; check the network and that "
      "python3 has its venv module, or get the file from PyPI and give it as -DMILLRACE_XGRAMMAR_ARCHIVE=FILE")
  endif()
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${scratch}")
  file(RENAME "${scratch}/${xgrammar_name}" "${xgrammar_folder}")
  file(REMOVE_RECURSE "${scratch}")
endfunction()
unpack_xgrammar()

# Its own CMake file would force Python's bindings, -Werror and link-time optimization.
file(GLOB_RECURSE xgrammar_sources "${xgrammar_folder}/cpp/*.cc")
list(FILTER xgrammar_sources EXCLUDE REGEX "/cpp/tvm_ffi/")
add_library(xgrammar STATIC ${xgrammar_sources})
target_include_directories(xgrammar SYSTEM
  PUBLIC "${xgrammar_folder}/include" "${xgrammar_folder}/3rdparty/dlpack/include"
  PRIVATE "${xgrammar_folder}/3rdparty/picojson")
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
# Older Clangs cannot compile it as C++20.
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)
# Millrace's warnings and sanitizers are not for it, but for the one that must see every lock.
set_target_properties(xgrammar PROPERTIES UNITY_BUILD OFF COMPILE_OPTIONS "-w;-ffile-prefix-map=${downloads}/=")
if(MILLRACE_SANITIZE MATCHES thread)
  target_compile_options(xgrammar PRIVATE -fsanitize=thread -O1)
elseif(MILLRACE_SANITIZE)
  target_compile_options(xgrammar PRIVATE -O0)
endif()
