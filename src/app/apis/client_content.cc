#include "app/apis/client_content.h"

#include "base/base64.h"
#include "engine/text/chat_request.h"
#include "engine/text/utf8.h"

namespace millrace {
namespace {

using JsonType = Json::Type;

bool is_any_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

Json readable_part_of(const Json& value) {
  Json kept{value.type, value.text};
  const bool is_image = value["type"].text == "image_generation_call";
  for (size_t index = 0; index < value.items.size(); ++index) {
    const Json& item = value.items[index];
    if (value.type == JsonType::kArray) {
      kept.items.push_back(readable_part_of(item));
      continue;
    }
    const std::string& key = value.keys[index];
    const bool is_binary = (key == "data" && value["type"].text != "text") || (key == "result" && is_image) ||
                           key == "blob" || item.text.starts_with("data:");
    if (!item.is_null() && !is_binary && !key.starts_with("encrypted_") &&
        !is_any_of(key, {"id", "signature", "cache_control"}))
      kept.add(key, readable_part_of(item));
  }
  return kept;
}

// Nothing unless it is UTF-8 text. A PDF may be that too.
std::optional<std::string> text_in_base64(std::string_view encoded) {
  const std::string bytes = from_inline_data(encoded).value_or("");
  if (bytes.empty() || bytes.starts_with("%PDF") || bytes.find('\0') != std::string::npos || find_invalid_utf8(bytes))
    return std::nullopt;
  return bytes.substr(byte_order_mark_bytes(bytes));
}

void add_heading(const Field& part, std::initializer_list<const char*> keys, ChatMessage& message) {
  for (const char* key : keys) {
    if (part[key].is(JsonType::kString)) message.parts.push_back({part[key].text() + "\n"});
  }
}

// Anthropic's has a `source`, and OpenAI's its fields in `file` or in itself.
void add_document(const Field& part, ChatMessage& message) {
  const Field file = part["file"].is_null() ? part : part["file"];
  const Field source = part["source"];
  add_heading(file, {"title", "context", "filename"}, message);
  if (source["type"].text() == "content") return read_client_content(source["content"], message);
  if (file["file_data"].text().starts_with("data:image/"))
    return message.parts.push_back(image_part(file["file_data"]));
  const std::optional<std::string> text =
      source["type"].text() == "text" ? source["data"].text()
                                      : text_in_base64((source.is_null() ? file["file_data"] : source["data"]).text());
  message.parts.push_back({text.value_or("[A document is left out here, since only text can be read.]")});
}

void add_reasoning(const Field& part, ChatMessage& message) {
  for (const char* key : {"thinking", "reasoning", "text"}) {
    const Field given = part[key];
    if (!given.is(JsonType::kArray)) message.reasoning += given.text();
    for (const Field& each : given.is(JsonType::kArray) ? given.items() : std::vector<Field>())
      message.reasoning += each["text"].text();
  }
}

}  // namespace

ContentPart note_of(const Field& item) { return {fmt::format("[{}]\n", spaced_json(readable_part_of(item.value())))}; }

void add_client_part(const Field& part, ChatMessage& message) {
  if (part.is(JsonType::kString)) return message.parts.push_back({part.text()});
  const std::string& type = part["type"].required().text();
  const bool is_made = message.role == Role::kAssistant || message.role == Role::kTool;
  if (is_any_of(type, {"thinking", "redacted_thinking", "reasoning", "reasoning_text"})) {
    add_reasoning(part, message);
  } else if (is_any_of(type, {"document", "file", "input_file"})) {
    add_document(part, message);
  } else if (type == "search_result") {
    add_heading(part, {"title", "source"}, message);
    read_client_content(part["content"], message);
  } else if (type == "refusal") {
    message.parts.push_back({part["refusal"].text()});
  } else if (type == "tool_reference") {
    message.parts.push_back({fmt::format("The tool {} is now available.\n", part["tool_name"].text())});
  } else if (is_image_type(type)) {
    message.parts.push_back(image_part(part));
  } else if ((is_made && part["text"].is_null()) || type.ends_with("_result") || type == "container_upload") {
    message.parts.push_back(note_of(part));
  } else {
    message.parts.push_back(read_part(part));
  }
}

void read_client_content(const Field& content, ChatMessage& message) {
  const auto is_part = [](const Json& value) {
    return value.type == JsonType::kString || value["type"].type == JsonType::kString;
  };
  const bool has_parts =
      content.is(JsonType::kArray) ? std::ranges::all_of(content.value().items, is_part) : is_part(content.value());
  if (message.role == Role::kTool && !content.is_null() && !has_parts) {
    message.parts.push_back({spaced_json(content.value())});
  } else if (content.is(JsonType::kArray)) {
    for (const Field& part : content.items()) add_client_part(part, message);
  } else if (content.is(JsonType::kObject) && content.has("type")) {
    add_client_part(content, message);
  } else if (message.parts.empty() && message.content.empty()) {
    read_content(content, message);
  } else {
    message.parts.push_back({content.text()});
  }
}

}  // namespace millrace
