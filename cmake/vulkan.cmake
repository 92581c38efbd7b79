# Sets MILLRACE_HAS_VULKAN. The build needs only headers and a compiler of GLSL; the loader is opened at run time.
set(MILLRACE_VULKAN AUTO CACHE STRING "Build the Vulkan backend: AUTO (if its headers and glslang are installed), ON or OFF")

set(MILLRACE_HAS_VULKAN OFF)
if(MILLRACE_VULKAN)
  find_path(MILLRACE_VULKAN_HEADERS vulkan/vulkan_core.h)
  find_program(MILLRACE_GLSLANG NAMES glslang glslangValidator)
  if(MILLRACE_VULKAN_HEADERS)
    # Headers have this from 1.3.208 on.
    file(STRINGS "${MILLRACE_VULKAN_HEADERS}/vulkan/vulkan_core.h" is_recent REGEX "define VK_KHR_portability_enumeration")
  endif()
  if(is_recent AND MILLRACE_GLSLANG)
    set(MILLRACE_HAS_VULKAN ON)
  elseif(NOT MILLRACE_VULKAN STREQUAL "AUTO")
    message(FATAL_ERROR "Vulkan needs glslang, and headers of 1.3.208 or later; run scripts/build, or set -DMILLRACE_VULKAN=OFF")
  endif()
endif()
message(STATUS "Vulkan backend: ${MILLRACE_HAS_VULKAN}")
