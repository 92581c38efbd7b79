#include "app/server/page.h"

namespace millrace {

std::string_view web_page() {
  return
#include "page.inc"
      ;
}

}  // namespace millrace
