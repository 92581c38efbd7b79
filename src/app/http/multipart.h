#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace millrace {

struct FormPart {
  std::string name;
  std::string file_name;
  std::string_view content;  // Within the body.
};

// A multipart/form-data body. Anything else is an Error.
std::vector<FormPart> parse_form(std::string_view content_type, std::string_view body);

}  // namespace millrace
