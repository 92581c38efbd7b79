// The web page, and the Markdown that it shows.
#pragma once

#include "app/http/http_server.h"

namespace millrace {

void send_page(HttpExchange& exchange);
// Raw HTML in the text is escaped. Links and images are left as they are, so the page must still filter them.
void serve_markdown(HttpExchange& exchange, RequestMemory& memory);

}  // namespace millrace
