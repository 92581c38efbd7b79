#pragma once

#include <string>

#include "storage/hub/url.h"

namespace millrace {

// What the environment says about reaching the Hub. An empty string is a setting left alone.
struct HubSettings {
  Url endpoint;            // Its text has no slash at the end.
  std::string http_proxy;  // Only what libcurl would overlook.
  std::string ca_bundle;
  std::string ca_folder;
  double stall_seconds = 30;
};

// Throws HubUnreachable if HF_HUB_OFFLINE forbids the network, and an Error for a setting that cannot be used.
HubSettings read_hub_settings();

// Both are empty if the user has none.
struct HubToken {
  std::string text;
  std::string source;  // For messages: a variable's name or a quoted path.
};

// Throws an Error for one that cannot be sent.
HubToken read_hub_token();

}  // namespace millrace
