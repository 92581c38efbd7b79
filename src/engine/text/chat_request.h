#pragma once

#include <cstdint>
#include <string_view>

#include "base/units.h"
#include "engine/text/chat_format.h"
#include "engine/text/json.h"

namespace millrace {

inline constexpr uint64_t kMaxChatRequestBytes = 64 * kMiB;

// Reads the fields of an OpenAI chat request that shape the prompt, and ignores the others. An Error names the field.
ChatRequest parse_chat_request(std::string_view body);

// Clients also send the role "developer", and efforts that the model does not have.
enum class Spellings : uint8_t { kOfMoonshot, kOfAnyClient };

void read_content(const Field& content, ChatMessage& message);
using ContentReader = void (*)(const Field& content, ChatMessage& message);

// For a caller that reads other fields of the same body.
ChatRequest chat_request_from(const Json& body, Spellings spellings = Spellings::kOfMoonshot,
                              ContentReader read_parts = read_content);

// Its parts, which other APIs share.
std::string_view nearest_effort(std::string_view effort);
Role read_role(const Field& field, Spellings spellings);
bool is_image_type(std::string_view type);
// `part` may also be the data alone.
ContentPart image_part(const Field& part);
ContentPart read_part(const Field& part);
std::string read_arguments(const Field& arguments);
// The arguments of a tool that takes free text.
std::string arguments_of_text(const std::string& input);
ToolChoice read_tool_choice(const Field& choice);

}  // namespace millrace
