find_package(CURL 7.68 REQUIRED)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

millrace_layer(hub
  SOURCES
    digest.cc file_locations.cc http.cc hub_client.cc listing.cc names.cc range_body.cc repository.cc retries.cc
    settings.cc tokens.cc url.cc
  USES base)
target_link_libraries(millrace_hub PRIVATE CURL::libcurl PkgConfig::CRYPTO nlohmann_json::nlohmann_json)
