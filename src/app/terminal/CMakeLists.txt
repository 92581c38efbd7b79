find_library(EDIT_LIBRARY edit REQUIRED)

millrace_layer(terminal
  SOURCES console.cc keyboard.cc line_editor.cc log_writer.cc
  USES text
  LIBRARIES ${EDIT_LIBRARY})
