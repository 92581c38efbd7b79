// Anthropic's Messages API.
#pragma once

#include "app/server/protocol.h"

namespace millrace {

// The body of POST /v1/messages, and of /v1/messages/count_tokens.
ApiRequest read_anthropic_request(const Field& body, const ServedModel& model);

}  // namespace millrace
