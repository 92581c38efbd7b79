#pragma once

#include "app/server/protocol.h"

namespace millrace {

// The body of POST /v1/responses.
ApiRequest read_responses_request(const Field& body, const ServedModel& model);

}  // namespace millrace
