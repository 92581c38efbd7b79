// /conversations, where the page keeps its chats.
#pragma once

#include "app/server/response_routes.h"

namespace millrace {

inline constexpr std::string_view kConversationsPath = "/conversations";

void serve_conversations(const Serving& serving, ResponseRoutes& responses, HttpExchange& exchange);

}  // namespace millrace
