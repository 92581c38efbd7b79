find_package(Boost 1.74 REQUIRED CONFIG)

millrace_layer(http
  SOURCES http_server.cc multipart.cc request_memory.cc
  USES base)
target_link_libraries(millrace_http PRIVATE Boost::headers)
# Boost 1.74 would otherwise use std::result_of, which libc++ has removed.
target_compile_definitions(millrace_http PRIVATE BOOST_ASIO_HAS_STD_INVOKE_RESULT)
