// What reading a whole file has shown, so that it is read only once. A cache in the user's state folder.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace millrace {

// `question` names what was asked and the file's stamp. Neither throws.
std::optional<uint8_t> recall_verdict(std::string_view question);
void remember_verdict(std::string_view question, uint8_t verdict);

}  // namespace millrace
