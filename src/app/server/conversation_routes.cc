#include "app/server/conversation_routes.h"

#include "engine/replies/conversation.h"

namespace millrace {
namespace {

// One conversation at a time is in memory outside a lease.
std::mutex conversations_mutex;

std::string request_for_reply(const StoredConversation& conversation) {
  Object input = Object::array();
  for (const ChatMessage& message : conversation.chat().messages) {
    if (!message.reasoning.empty())
      input.push_back({{"type", "reasoning"}, {"content", Object::array({{{"text", message.reasoning}}})}});
    Object parts = Object::array();
    for (const ContentPart& part : message.parts)
      parts.push_back({{"type", part.is_text() ? "input_text" : "input_image"},
                       {part.is_text() ? "text" : "image_url", part.text}});
    input.push_back({{"role", name_of(message.role)}, {"content", parts.empty() ? Object(message.content) : parts}});
  }
  Object body = {{"input", std::move(input)}, {"background", true}};
  if (!conversation.effort.empty()) body["reasoning"]["effort"] = conversation.effort;
  if (conversation.sampling.temperature) body["temperature"] = *conversation.sampling.temperature;
  return spell(body);
}

StoredConversation load_or_refuse(WorkStore& store, const std::string& id) {
  std::optional<StoredConversation> conversation = load_conversation(store, id);
  if (!conversation) throw not_stored("conversation", id);
  return std::move(*conversation);
}

// `id` is empty for a new one.
std::string save_from_request(const Serving& serving, ResponseRoutes& responses, HttpExchange& exchange,
                              const std::string& id) {
  RequestMemory::Lease memory(serving.memory, RequestMemory::Use::kRequest);
  StoredConversation conversation;
  bool wants_reply = false;
  uint64_t needed_bytes = 0;
  read_prompt_request(exchange, serving.model, memory, [&](const Field& body) {
    conversation = read_conversation(body);
    wants_reply = body["reply"].flag_or(false);
    needed_bytes = memory.bytes();
  });
  memory.hold(needed_bytes / 2);
  if (wants_reply && (conversation.messages.empty() || conversation.messages.back().role != Role::kUser))
    fail("there is nothing to reply to; end the messages with the user's");

  const std::lock_guard lock(conversations_mutex);
  if (!id.empty() && !load_or_refuse(serving.store, id).pending.empty())
    throw HttpError(409, "a reply is being written in this conversation; stop it first");
  if (id.empty()) conversation.revision = 0;
  if (!id.empty()) conversation.id = id;
  conversation.pending = wants_reply ? responses.store_for(conversation.id, request_for_reply(conversation)) : "";
  if (!save_conversation(serving.store, conversation)) {
    if (wants_reply) serving.store.erase(conversation.pending);
    throw HttpError(409, "the conversation has changed elsewhere; load it again");
  }
  responses.wake();
  return conversation.json();
}

}  // namespace

void serve_conversations(const Serving& serving, ResponseRoutes& responses, HttpExchange& exchange) {
  const ItemPath path(exchange.path(), kConversationsPath);
  if (!path.action.empty()) throw no_such_path(exchange.path());
  const std::string_view method = expect_method(exchange, path.id.empty() ? "GET, POST" : "GET, PUT, DELETE");
  if (method == "POST" || method == "PUT")
    return exchange.respond(200, kJsonType, save_from_request(serving, responses, exchange, path.id));
  if (path.id.empty()) {
    Object data = Object::array();
    for (const StoredItem& item : list_conversations(serving.store))
      data.push_back({{"id", item.id}, {"title", title_of(item)}, {"used_at", item.used_microseconds / 1'000'000}});
    return respond_json(exchange, {{"object", "list"}, {"data", std::move(data)}});
  }

  const StoredItem item = find_stored(serving.store, kConversationKind, "conversation", path.id);
  std::unique_lock lock(conversations_mutex);
  if (method == "DELETE") {
    erase_stored(serving.store, item.id);
    lock.unlock();
    return respond_json(exchange, {{"id", item.id}, {"deleted", true}});
  }
  serving.store.mark_used(item);
  const std::string text = load_or_refuse(serving.store, item.id).json();
  RequestMemory::Lease memory(serving.memory, RequestMemory::Use::kAnswer);
  memory.hold(2 * text.size());
  lock.unlock();
  exchange.respond(200, kJsonType, text);
}

}  // namespace millrace
