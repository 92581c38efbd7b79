find_package(CURL 7.68 REQUIRED)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

millrace_layer(hub
  SOURCES http.cc hub_client.cc names.cc repository.cc settings.cc url.cc
  USES base)
target_link_libraries(millrace_hub PRIVATE CURL::libcurl PkgConfig::CRYPTO nlohmann_json::nlohmann_json)
