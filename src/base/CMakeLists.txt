pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET GLOBAL libcrypto)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET GLOBAL libxxhash)

millrace_layer(base
  SOURCES
    base64.cc checksum.cc control_groups.cc disk_access.cc error.cc file.cc host_memory.cc prompt.cc record.cc system.cc
    threads.cc timeline.cc units.cc
  LIBRARIES fmt::fmt PkgConfig::CRYPTO PkgConfig::UTF8PROC PkgConfig::XXHASH Threads::Threads)

if(APPLE)
  target_sources(millrace_base PRIVATE platform_macos.cc stay_awake_macos.cc system_macos.cc)
  # Apple's frameworks declare many short names outside any namespace.
  set_source_files_properties(stay_awake_macos.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(millrace_base PRIVATE "-framework IOKit" "-framework CoreFoundation")
else()
  target_sources(millrace_base PRIVATE platform_linux.cc stay_awake_linux.cc)
endif()

# xxHash's macros would reach the other files.
set_source_files_properties(checksum.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(millrace_base PRIVATE checksum_avx2.cc)
  set_source_files_properties(checksum_avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-O3")
endif()
