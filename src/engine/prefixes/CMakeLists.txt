millrace_layer(prefixes
  SOURCES blob_store.cc identity.cc saved_prefixes.cc sealed_blobs.cc turn_history.cc
  USES model)

# A saved state is tied to the sources that computed it, so nobody has to remember a version number.
add_custom_command(OUTPUT arithmetic_digest.inc
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}/src" "-DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/arithmetic_digest.inc"
          "-DPATTERNS=compute/*;model/*;engine/images/*;engine/drafts/dense_layers.*;engine/drafts/dspark*"
          -P "${PROJECT_SOURCE_DIR}/cmake/digest_sources.cmake"
  DEPFILE "${CMAKE_CURRENT_BINARY_DIR}/arithmetic_digest.inc.d"
  VERBATIM)
add_custom_target(arithmetic_digest DEPENDS arithmetic_digest.inc)
add_dependencies(millrace_prefixes arithmetic_digest)
target_include_directories(millrace_prefixes PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
