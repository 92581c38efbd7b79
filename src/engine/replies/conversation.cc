#include "engine/replies/conversation.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "engine/text/chat_request.h"
#include "engine/text/utf8.h"

namespace millrace {
namespace {

using Tree = nlohmann::ordered_json;

constexpr size_t kTitleCharacters = 60;

std::string dumped(const Tree& tree) { return tree.dump(-1, ' ', false, Tree::error_handler_t::replace); }

template <typename Value>
Tree or_null(const std::optional<Value>& value) {
  return value ? Tree(*value) : Tree();
}

StoredMessage read_stored_message(const Field& field) {
  StoredMessage message{.role = read_role(field["role"], Spellings::kOfMoonshot),
                        .content = field["content"].text(),
                        .reasoning = field["reasoning"].text(),
                        .note = field["note"].text(),
                        .error = field["error"].text()};
  if (message.role != Role::kUser && message.role != Role::kAssistant) field["role"].fail_type("user or assistant");
  for (const Field& file : field["attachments"].items())
    message.attachments.push_back({file["name"].text(), file["text"].text()});
  for (const Field& image : field["images"].items())
    message.images.push_back({image["name"].text(), image["url"].text()});
  return message;
}

StoredMessage message_of(WorkStore& store, const std::optional<StoredItem>& response) {
  StoredMessage message{.role = Role::kAssistant};
  if (!response) return {.role = Role::kAssistant, .error = "the reply was deleted; ask for it again"};
  const Tree output = Tree::parse(store.read_part(response->id, Track::kItems, 1), nullptr, false);
  for (const Tree& item : output.is_array() ? output : Tree::array()) {
    for (const Tree& part : item.value("content", Tree::array()))
      (item["type"] == "reasoning" ? message.reasoning : message.content) += part.value("text", "");
  }
  const Tree head = Tree::parse(response->head);
  message.error = head.value("error", "");
  if (head["status"] == "cancelled") message.note = "Stopped";
  if (const Tree usage = head.value("usage", Tree()); usage.is_object()) {
    const double seconds = ratio(head.value("ended_microseconds", int64_t{0}) - response->created_microseconds, 1e6);
    message.note = fmt::format("{} tokens in {}; {} of {} prompt tokens reused{}", usage["output_tokens"].dump(),
                               format_duration(seconds), usage["input_tokens_details"]["cached_tokens"].dump(),
                               usage["input_tokens"].dump(), head["status"] == "incomplete" ? "; cut short" : "");
  }
  return message;
}

}  // namespace

std::string StoredMessage::text_for_model() const {
  std::string text;
  for (const Attachment& file : attachments)
    text += fmt::format("<file name=\"{}\">\n{}\n</file>\n\n", escape_json(file.name), file.text);
  return text + content;
}

std::string StoredConversation::title() const {
  if (messages.empty()) return "";
  const StoredMessage& first = messages.front();
  std::string_view rest = trimmed(first.content);
  if (rest.empty() && !first.attachments.empty()) rest = first.attachments.front().name;
  if (rest.empty() && !first.images.empty()) rest = first.images.front().name;
  std::string title;
  for (size_t count = 0; count < kTitleCharacters && !rest.empty(); ++count) {
    const Utf8Character next = first_character(rest);
    append_character(next.code < ' ' || (next.code >= 0x7f && next.code < 0xa0) ? ' ' : next.code, title);
    rest.remove_prefix(next.size_bytes);
  }
  return rest.empty() ? title : title + "…";
}

ChatRequest StoredConversation::chat() const {
  ChatRequest chat;
  if (!effort.empty()) set_reasoning_effort(chat, effort);
  if (!system.empty()) chat.messages.push_back({.role = Role::kSystem, .content = system});
  for (const StoredMessage& message : messages) {
    if (message.role == Role::kAssistant && message.content.empty() && message.reasoning.empty()) continue;
    ChatMessage& added = chat.messages.emplace_back(ChatMessage{.role = message.role, .reasoning = message.reasoning});
    for (const StoredImage& image : message.images) added.parts.push_back({image.url, quote(image.name)});
    (added.parts.empty() ? added.content : added.parts.emplace_back().text) = message.text_for_model();
  }
  return chat;
}

std::string StoredConversation::json() const {
  Tree list = Tree::array();
  for (const StoredMessage& message : messages) {
    Tree files = Tree::array();
    for (const Attachment& file : message.attachments) files.push_back({{"name", file.name}, {"text", file.text}});
    Tree images = Tree::array();
    for (const StoredImage& image : message.images) images.push_back({{"name", image.name}, {"url", image.url}});
    list.push_back({{"role", name_of(message.role)},
                    {"content", message.content},
                    {"reasoning", message.reasoning},
                    {"attachments", std::move(files)},
                    {"images", std::move(images)},
                    {"note", message.note},
                    {"error", message.error}});
  }
  return dumped({{"id", id},
                 {"revision", revision},
                 {"title", title()},
                 {"system", system},
                 {"effort", effort},
                 {"temperature", or_null(sampling.temperature)},
                 {"top_k", or_null(sampling.top_k)},
                 {"top_p", or_null(sampling.top_p)},
                 {"min_p", or_null(sampling.min_p)},
                 {"seed", or_null(sampling.seed)},
                 {"json_schema", or_null(json_schema)},
                 {"max_tokens", or_null(max_tokens)},
                 {"thinking_budget", or_null(thinking_budget_tokens)},
                 {"pending", pending},
                 {"messages", std::move(list)}});
}

std::string StoredConversation::markdown() const {
  std::string text = system.empty() ? "" : fmt::format("## System\n\n{}\n\n", system);
  for (const StoredMessage& message : messages) {
    text += message.role == Role::kUser ? "## You\n\n" : "## Kimi\n\n";
    for (const StoredImage& image : message.images) text += fmt::format("(The picture {})\n\n", image.name);
    if (!message.reasoning.empty())
      text += fmt::format("<details><summary>Reasoning</summary>\n\n{}\n\n</details>\n\n", message.reasoning);
    text += message.text_for_model() + "\n\n";
  }
  return text;
}

StoredConversation read_conversation(const Field& body) {
  StoredConversation conversation{.revision = body["revision"].count(0).value_or(0),
                                  .system = body["system"].text(),
                                  .effort = body["effort"].text(),
                                  .pending = body["pending"].text()};
  if (ChatRequest trial; !conversation.effort.empty()) set_reasoning_effort(trial, conversation.effort);
  conversation.sampling = read_wishes(body);
  if (!body["json_schema"].is_null()) conversation.json_schema = body["json_schema"].text();
  conversation.max_tokens = body["max_tokens"].count(0);
  conversation.thinking_budget_tokens = body["thinking_budget"].count(0);
  for (const Field& message : body["messages"].items()) conversation.messages.push_back(read_stored_message(message));
  return conversation;
}

std::optional<StoredConversation> load_as_stored(WorkStore& store, const std::string& id) {
  const std::optional<StoredItem> item = id.starts_with(kConversationKind) ? store.find(id) : std::nullopt;
  if (!item) return std::nullopt;
  const Json body = parse_json(store.read_part(id, Track::kContent), "the stored conversation");
  StoredConversation conversation = read_conversation(Field(body, ""));
  conversation.id = id;
  return conversation;
}

std::optional<StoredConversation> load_conversation(WorkStore& store, const std::string& id) {
  std::optional<StoredConversation> conversation = load_as_stored(store, id);
  if (!conversation || conversation->pending.empty()) return conversation;
  const std::optional<StoredItem> response = store.find(conversation->pending);
  if (response && !has_ended(store, *response)) return conversation;
  conversation->messages.push_back(message_of(store, response));
  const std::string response_id = std::exchange(conversation->pending, {});
  if (!save_conversation(store, *conversation)) return load_as_stored(store, id);
  store.erase(response_id);
  return conversation;
}

bool save_conversation(WorkStore& store, StoredConversation& conversation) {
  static std::mutex saving;
  const std::lock_guard lock(saving);
  const std::optional<StoredItem> stored = store.find(conversation.id);
  if (conversation.revision != (stored ? Tree::parse(stored->head).value("revision", size_t{0}) : 0)) return false;
  ++conversation.revision;
  const StoredPart content{Track::kContent, 0, conversation.json()};
  store.put({.id = conversation.id,
             .head = dumped({{"title", conversation.title()}, {"revision", conversation.revision}}),
             .need = Need::kWanted,
             .created_microseconds = stored ? stored->created_microseconds : 0},
            {&content, 1});
  return true;
}

std::vector<StoredItem> list_conversations(WorkStore& store) {
  std::vector<StoredItem> items = store.list(kConversationKind);
  std::ranges::sort(items, std::greater(), &StoredItem::used_microseconds);
  return items;
}

std::string title_of(const StoredItem& conversation) { return Tree::parse(conversation.head).value("title", ""); }

bool has_ended(WorkStore& store, const StoredItem& response) {
  if (Tree::parse(response.head).value("is_whole", false)) return true;
  return response.need != Need::kUnfinished && !store.is_claimed(response.id);
}

}  // namespace millrace
