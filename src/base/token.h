#pragma once

#include <cstddef>
#include <cstdint>

namespace millrace {

using TokenId = uint32_t;

// Where the parts of a chat's prompt end. All are 0 for raw text.
struct PromptShape {
  size_t preamble_end = 0;  // The tools and the system's messages.
  size_t history_end = 0;   // All messages but the last.
  size_t messages_end = 0;
  bool has_trailing_notes = false;  // They are not part of the next turn's prompt.
  bool is_last_from_user = false;
};

}  // namespace millrace
