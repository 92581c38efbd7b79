#include "app/apis/request_reader.h"

#include <algorithm>
#include <mutex>

#include "engine/text/chat_request.h"

namespace millrace {
namespace {

// Bytes of memory for each byte and each value or key of a body.
struct BodyCost {
  uint64_t per_byte = 0;
  uint64_t per_item = 0;
};
// With the slack of strings and vectors that grow.
constexpr BodyCost kParsedCost{4, 192};
// Beside the tree are then its copies as messages and tools, their escaped text, and their ids.
constexpr BodyCost kTranslationCost{12, 384};

// An image's data are copied and decoded, but never tokenized.
constexpr uint64_t kTranslationBytesPerImageByte = 5;

// As in \u0001.
constexpr uint64_t kMostWrittenBytesPerByte = 6;
// A part of one token takes five, and some clients add fields that are ignored.
constexpr uint64_t kMostItemsPerToken = 8;
constexpr uint64_t kIgnoredBytes = kMiB;
constexpr uint64_t kIgnoredItems = 16384;

struct BodySize {
  uint64_t bytes = 0;
  uint64_t items = 0;

  void add(const JsonGrowth& growth) {
    bytes += growth.bytes;
    items += growth.items;
  }
  uint64_t memory_bytes(const BodyCost& cost) const { return bytes * cost.per_byte + items * cost.per_item; }
};

bool is_one_of(std::string_view member, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), member) != names.end();
}

uint64_t image_bytes_in(const Json& value, bool is_image = false) {
  is_image = is_image || is_image_type(value["type"].text);
  uint64_t bytes = is_image ? value.text.size() : 0;
  for (size_t index = 0; index < value.items.size(); ++index)
    bytes += image_bytes_in(value.items[index], is_image || (!value.keys.empty() && value.keys[index] == "images"));
  return bytes;
}

bool cannot_fit(const BodySize& size, uint64_t items_per_token, const PromptLimit& limit) {
  return size.bytes > limit.tokens * limit.longest_token_bytes * kMostWrittenBytesPerByte + kIgnoredBytes ||
         size.items > limit.tokens * items_per_token + kIgnoredItems;
}

void read_parts(const std::function<std::string()>& next_part, const PromptLimit& limit, RequestMemory::Lease& memory,
                const std::function<void(const Field& body)>& translate) {
  BodySize all;
  BodySize chat;
  BodySize repeated;
  const auto measure = [&](const JsonGrowth& growth) {
    all.add(growth);
    if (is_one_of(growth.member, {"messages", "input", "system", "instructions", "tools"})) chat.add(growth);
    if (is_one_of(growth.member, {"tools", "tool_choice", "metadata", "instructions"})) repeated.add(growth);
    // This may be a list of prompts, each a text or a list of ids.
    const bool is_raw = growth.member == "prompt";
    if (cannot_fit(chat, kMostItemsPerToken, limit) ||
        (is_raw && cannot_fit({growth.last_item_bytes, growth.last_list_items}, 1, limit)))
      throw PromptTooLong(limit.tokens);
    memory.hold(all.memory_bytes(kParsedCost));
  };
  {
    const Json body = parse_json_parts(next_part, measure, "the request");
    static std::mutex scratch_mutex;
    const std::lock_guard lock(scratch_mutex);
    const uint64_t image_bytes =
        image_bytes_in(body["messages"]) + image_bytes_in(body["input"]) + image_bytes_in(body["images"], true);
    all.bytes -= std::min(all.bytes, image_bytes);
    memory.hold(all.memory_bytes(kTranslationCost) + image_bytes * kTranslationBytesPerImageByte);
    translate(Field(body, "").required());
  }
  memory.hold(repeated.memory_bytes(kParsedCost));
}

}  // namespace

void read_request(HttpExchange& exchange, const PromptLimit& limit, RequestMemory::Lease& memory,
                  const std::function<void(const Field& body)>& translate) {
  const std::string_view encoding = exchange.header("Content-Encoding").value_or("identity");
  if (encoding != "identity")
    throw HttpError(415, fmt::format("the body is encoded as {}; send it plain", quote(encoding)));
  read_parts([&] { return exchange.read_body_part(); }, limit, memory, translate);
}

void read_request(std::string_view text, const PromptLimit& limit, RequestMemory::Lease& memory,
                  const std::function<void(const Field& body)>& translate) {
  const auto next_part = [&] {
    std::string part(text.substr(0, 16 * kKiB));
    text.remove_prefix(part.size());
    return part;
  };
  read_parts(next_part, limit, memory, translate);
}

}  // namespace millrace
