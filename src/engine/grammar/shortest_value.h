// Guards against schemas that force text without end.
#pragma once

#include "engine/text/json.h"

namespace millrace {

// Whether every subschema of what enforceable_schema() is making has a value of at most about that many bytes. The
// library looks ahead through all forced text, so it would never come to the end of a value that must hold itself.
bool has_short_values(const Json& root, size_t most_bytes);

}  // namespace millrace
