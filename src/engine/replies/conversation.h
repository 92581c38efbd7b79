// A conversation as `chat` and the page keep it.
#pragma once

#include "engine/generation.h"
#include "engine/replies/work_store.h"
#include "engine/text/chat_format.h"
#include "engine/text/json.h"

namespace millrace {

struct Attachment {
  std::string name;
  std::string text;
};

struct StoredImage {
  std::string name;
  std::string url;  // A data URL.
};

struct StoredMessage {
  Role role = Role::kUser;
  std::string content;
  std::string reasoning;
  std::vector<Attachment> attachments;
  // How a reply went, for the user and not for the model.
  std::string note;
  std::string error;
  std::vector<StoredImage> images;  // They come before the text.

  // With the attachments before it.
  std::string text_for_model() const;
};

struct StoredConversation {
  std::string id = random_id(kConversationKind);
  size_t revision = 0;  // How often it has been saved.
  std::string system;
  std::string effort;  // Empty for the default.
  SamplingWishes sampling;
  std::optional<std::string> json_schema;  // As text.
  std::optional<size_t> max_tokens;
  std::optional<size_t> thinking_budget_tokens;
  std::vector<StoredMessage> messages;
  std::string pending;  // The background response that is writing the next message.

  // The beginning of the first message, on one line.
  std::string title() const;
  // Without the replies that have no text. Its images are yet to be read.
  ChatRequest chat() const;
  std::string json() const;
  // For people to read.
  std::string markdown() const;
};

// All but the id. An Error names the field.
StoredConversation read_conversation(const Field& body);

std::optional<StoredConversation> load_as_stored(WorkStore& store, const std::string& id);
// The same, but a pending response that has ended becomes its last message.
std::optional<StoredConversation> load_conversation(WorkStore& store, const std::string& id);
// Counts the revision up. False, with nothing stored, if somebody else has saved or deleted it since it was loaded.
bool save_conversation(WorkStore& store, StoredConversation& conversation);

// The last used first.
std::vector<StoredItem> list_conversations(WorkStore& store);
std::string title_of(const StoredItem& conversation);

// Whether a stored response will change no more.
bool has_ended(WorkStore& store, const StoredItem& response);

}  // namespace millrace
