#pragma once

#include <cstdint>
#include <string_view>

#include "base/units.h"
#include "text/chat_format.h"
#include "text/json.h"

namespace millrace {

inline constexpr uint64_t kMaxChatRequestBytes = 64 * kMiB;

// Reads the fields of an OpenAI chat request that shape the prompt, and ignores the others. An Error names the field.
ChatRequest parse_chat_request(std::string_view body);
// For a caller that reads other fields of the same body.
ChatRequest chat_request_from(const Json& body);

}  // namespace millrace
