find_package(CURL 7.68 REQUIRED)

millrace_layer(hub
  SOURCES http.cc hub_client.cc names.cc repository.cc settings.cc url.cc
  USES base)
target_link_libraries(millrace_hub PRIVATE CURL::libcurl nlohmann_json::nlohmann_json)
