#pragma once

#include "app/http/http_server.h"
#include "engine/text/json.h"

namespace millrace {

// The tokenizer's scratch and a prompt's ids. Requests are translated one at a time, so the budget holds this once.
inline constexpr uint64_t kTranslationScratchBytes = 24 * kMiB;

struct PromptLimit {
  size_t tokens = kMaxJsonValues;
  size_t longest_token_bytes = 256;
};

// Parses a body as it arrives and hands it to `translate`. It throws PromptTooLong as soon as the prompt cannot be
// within `limit`, and an HttpError as soon as `memory` cannot hold the body. Afterwards `memory` covers the fields that
// an answer repeats.
void read_request(HttpExchange& exchange, const PromptLimit& limit, RequestMemory::Lease& memory,
                  const std::function<void(const Field& body)>& translate);
// The same for a body that was stored.
void read_request(std::string_view text, const PromptLimit& limit, RequestMemory::Lease& memory,
                  const std::function<void(const Field& body)>& translate);

}  // namespace millrace
