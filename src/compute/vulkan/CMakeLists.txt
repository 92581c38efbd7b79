if(NOT MILLRACE_HAS_VULKAN)
  millrace_layer(vulkan SOURCES absent.cc USES compute)
  return()
endif()

# Each kernel becomes a list of numbers, which shaders.inc enters in a table under its name.
set(included attention.glsl common.glsl contexts.glsl groups.glsl pages.glsl quads.glsl weights.glsl)
list(TRANSFORM included PREPEND kernels/)
foreach(name
    attend_parts attend_plainly ceilings cells gather_best join_parts kda narrow_product norms plain_product route
    score_pages wide_product)
  set(kernel "${CMAKE_CURRENT_SOURCE_DIR}/kernels/${name}.comp")
  add_custom_command(OUTPUT ${name}.inc
    COMMAND "${MILLRACE_GLSLANG}" --quiet --target-env vulkan1.2 -x -o ${name}.inc "${kernel}"
    DEPENDS "${kernel}" ${included} VERBATIM)
  list(APPEND compiled ${name}.inc)
  string(APPEND table "static const uint32_t ${name}[] = {\n#include \"${name}.inc\"\n};\ncompiled[\"${name}\"] = ${name};\n")
endforeach()
file(CONFIGURE OUTPUT shaders.inc CONTENT "${table}")
add_custom_target(vulkan_shaders DEPENDS ${compiled})

millrace_layer(vulkan
  SOURCES
    adapter.cc attention.cc device.cc heap.cc imports.cc instance.cc lane.cc products.cc queue.cc rows.cc search.cc
    selection.cc shaders.cc spirv.cc vulkan_backend.cc vulkan_link.cc
  USES compute
  LIBRARIES ${CMAKE_DL_LIBS})
add_dependencies(millrace_vulkan vulkan_shaders)
target_include_directories(millrace_vulkan PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_include_directories(millrace_vulkan SYSTEM PUBLIC "${MILLRACE_VULKAN_HEADERS}")

# Never built. It gives clang-tidy a command for the file.
add_library(vulkan_absent OBJECT EXCLUDE_FROM_ALL absent.cc)
target_link_libraries(vulkan_absent PRIVATE millrace_compute)
