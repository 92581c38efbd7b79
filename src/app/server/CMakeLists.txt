find_path(MD4C_INCLUDE_DIR md4c-html.h REQUIRED)
find_library(MD4C_LIBRARY md4c REQUIRED)
find_library(MD4C_HTML_LIBRARY md4c-html REQUIRED)

millrace_layer(server
  SOURCES
    background_responses.cc batch_routes.cc batch_run.cc batch_survey.cc conversation_routes.cc engine_slot.cc
    file_routes.cc live_answer.cc metrics.cc page.cc recorded_choice.cc request_queue.cc response_routes.cc routes.cc
    serving.cc
  USES apis)
target_link_libraries(millrace_server PRIVATE ${MD4C_HTML_LIBRARY} ${MD4C_LIBRARY})
target_include_directories(millrace_server SYSTEM PRIVATE "${MD4C_INCLUDE_DIR}")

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
