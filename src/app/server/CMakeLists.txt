find_package(Boost 1.74 REQUIRED CONFIG)
find_path(MD4C_INCLUDE_DIR md4c-html.h REQUIRED)
find_library(MD4C_LIBRARY md4c REQUIRED)
find_library(MD4C_HTML_LIBRARY md4c-html REQUIRED)

millrace_layer(server
  SOURCES
    anthropic.cc background_responses.cc batch_routes.cc batch_run.cc batch_survey.cc chat_intent.cc client_content.cc
    conversation_routes.cc engine_slot.cc file_routes.cc foreign_fields.cc http_server.cc job.cc live_answer.cc metrics.cc multipart.cc
    ollama.cc openai.cc openai_chat_request.cc openai_responses.cc page.cc protocol.cc recorded_choice.cc
    reply_writer.cc request_memory.cc request_queue.cc request_reader.cc response_routes.cc responses_request.cc
    routes.cc serving.cc stored_response.cc
  USES replies
  LIBRARIES nlohmann_json::nlohmann_json)
target_link_libraries(millrace_server PRIVATE Boost::headers ${MD4C_HTML_LIBRARY} ${MD4C_LIBRARY})
target_include_directories(millrace_server SYSTEM PRIVATE "${MD4C_INCLUDE_DIR}")
# Boost 1.74 would otherwise use std::result_of, which libc++ has removed.
target_compile_definitions(millrace_server PRIVATE BOOST_ASIO_HAS_STD_INVOKE_RESULT)
# Asio is slow to compile, and nothing else needs it.
set_source_files_properties(http_server.cc page.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The page is one file, with its style and its scripts within it.
set(page_scripts common.js markdown.js messages.js attachments.js chat.js charts.js status.js)
foreach(name index.html style.css ${page_scripts})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${name})
endforeach()
file(READ page/style.css style)
foreach(name ${page_scripts})
  file(READ page/${name} text)
  string(APPEND script "${text}")
endforeach()
file(READ page/index.html page)
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
target_include_directories(millrace_server PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
