# For scripts/compile-macos. The libraries are Linux's, so only their headers are of use: nothing can be linked.
include("${CMAKE_CURRENT_LIST_DIR}/arm64-libraries.cmake")
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
get_filename_component(CMAKE_CXX_COMPILER "${CMAKE_CURRENT_LIST_DIR}/../../scripts/zig-macos" ABSOLUTE)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_INSTALL_NAME_TOOL install_name_tool)
# Zig has the headers of macOS's C library, and none of its frameworks'.
get_filename_component(frameworks "${CMAKE_CURRENT_LIST_DIR}/../../tests/base/macos/frameworks" ABSOLUTE)
list(APPEND CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES "${frameworks}")
