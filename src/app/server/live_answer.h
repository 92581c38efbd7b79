#pragma once

#include "app/server/serving.h"

namespace millrace {

// Answers a submitted job on its client's connection, whole or streamed, and settles its record. Returns the status.
int answer_live(const Serving& serving, HttpExchange& exchange, Protocol& protocol, Job& job);

}  // namespace millrace
