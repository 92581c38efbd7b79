#pragma once

#include <string>

#include "hub/url.h"

namespace millrace {

// What the environment says about reaching the Hub. An empty string is a setting left alone.
struct HubSettings {
  Url endpoint;  // Its text has no slash at the end.
  std::string token;
  std::string token_source;  // For messages: a variable's name or a quoted path.
  std::string http_proxy;    // Only what libcurl would overlook.
  std::string ca_bundle;
  std::string ca_folder;
  double stall_seconds = 30;
};

// Throws HubUnreachable if HF_HUB_OFFLINE forbids the network, and an Error for a setting that cannot be used.
HubSettings read_hub_settings();

}  // namespace millrace
