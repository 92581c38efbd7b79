#pragma once

#include "app/apis/chat_intent.h"

namespace millrace {

// The body of POST /v1/chat/completions, with the fields that Moonshot, OpenRouter, vLLM and llama.cpp add. One of
// those may set the budget for thinking.
ChatIntent read_openai_chat(const Field& body, ApiRequest& api_request);

// `format` has a `type`, and `holder` the `schema` and `strict` of the type json_schema.
void read_openai_format(const Field& format, const Field& holder, ChatIntent& intent);

}  // namespace millrace
