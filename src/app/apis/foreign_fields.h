#pragma once

#include "engine/text/json.h"

namespace millrace {

// Refuses by name each published field that would change the answer and is not honoured, unless its value is the one
// that changes nothing. docs/reference/apis.md lists them.
void refuse_foreign_fields(const Field& fields);

}  // namespace millrace
