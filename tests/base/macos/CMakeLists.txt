# The layer base as a Mac has it, over a fake of macOS. Its objects come before the real ones, which go unused.
get_target_property(linux_sources millrace_base SOURCES)
get_target_property(base_folder millrace_base SOURCE_DIR)
set(base_sources "${base_folder}/system_macos.cc")
foreach(source ${linux_sources})
  # One with settings of its own is an object of its own, which the real library supplies.
  get_source_file_property(options "${base_folder}/${source}" TARGET_DIRECTORY millrace_base COMPILE_OPTIONS)
  get_source_file_property(alone "${base_folder}/${source}" TARGET_DIRECTORY millrace_base SKIP_UNITY_BUILD_INCLUSION)
  if(NOT options AND NOT alone)
    string(REPLACE _linux.cc _macos.cc source "${source}")
    list(APPEND base_sources "${base_folder}/${source}")
  endif()
endforeach()
set(macos_sources ${base_sources})
list(FILTER macos_sources INCLUDE REGEX "_macos[.]cc$")

foreach(header mach/mach.h mach-o/dyld.h sys/mount.h sys/sysctl.h)
  file(CONFIGURE OUTPUT "include/${header}" CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/system/darwin.h\"\n")
endforeach()
set_source_files_properties(${macos_sources} fake_macos.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}/include;${CMAKE_CURRENT_SOURCE_DIR}/frameworks")
set_source_files_properties("${base_folder}/system.cc" PROPERTIES
  COMPILE_DEFINITIONS "usable_cores=linux_cores;available_memory_bytes=linux_memory_bytes;ask_for_prompt_wake_ups=linux_ask")

add_library(fake_macos OBJECT ${base_sources} fake_macos.cc)
# A fortified call has another name, and would pass the fake by.
target_compile_options(fake_macos PRIVATE -U_FORTIFY_SOURCE -O0)
target_link_libraries(fake_macos PUBLIC millrace_base)
target_link_options(fake_macos INTERFACE
  LINKER:--wrap=fcntl,--wrap=mmap,--wrap=msync,--wrap=munmap,--wrap=pread,--wrap=pwrite,--wrap=sysconf)

millrace_test(macos SOURCES macos_test.cc LIBRARIES fake_macos)

add_executable(millrace-on-fake-macos "${PROJECT_SOURCE_DIR}/src/app/cli/main.cc")
target_link_libraries(millrace-on-fake-macos PRIVATE fake_macos millrace_cli)
