pkg_check_modules(SQLITE REQUIRED IMPORTED_TARGET sqlite3)

millrace_layer(replies
  SOURCES conversation.cc database.cc reply_record.cc work_store.cc work_tables.cc
  USES engine)
target_link_libraries(millrace_replies PRIVATE PkgConfig::SQLITE nlohmann_json::nlohmann_json)
