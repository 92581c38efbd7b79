find_package(Boost 1.74 REQUIRED CONFIG)

millrace_layer(server
  SOURCES
    anthropic.cc http_server.cc job.cc metrics.cc openai.cc openai_responses.cc protocol.cc reply_writer.cc
    request_memory.cc request_queue.cc request_reader.cc routes.cc
  USES engine)
target_link_libraries(millrace_server PRIVATE Boost::headers)
# Boost 1.74 would otherwise use std::result_of, which libc++ has removed.
target_compile_definitions(millrace_server PRIVATE BOOST_ASIO_HAS_STD_INVOKE_RESULT)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.html)
file(READ page.html page)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
target_include_directories(millrace_server PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
