#pragma once

#include "app/apis/protocol.h"

namespace millrace {

// Ollama's paths that describe the server and its model. Throws 404 for any other.
void describe_as_ollama(HttpExchange& exchange, const ServedModel& model, bool is_loaded, RequestMemory& memory);

}  // namespace millrace
