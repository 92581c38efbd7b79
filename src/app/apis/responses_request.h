// The requests of OpenAI's Responses API.
#pragma once

#include <map>

#include "app/apis/protocol.h"

namespace millrace {

// A tool as its client knows it. The model knows only functions, each with one name.
struct ToolOrigin {
  std::string name;
  std::string group;  // Its namespace, if any.
  bool takes_text = false;
  bool searches_tools = false;
};
using ToolOrigins = std::map<std::string, ToolOrigin>;  // By the name that the model has for it.

ApiRequest read_responses_request(const Field& body, const ServedModel& model, ToolOrigins& tools);

}  // namespace millrace
