#pragma once

#include <string_view>

namespace millrace {

// page.html
std::string_view web_page();

}  // namespace millrace
