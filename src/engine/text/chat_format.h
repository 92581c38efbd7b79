#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/prompt.h"
#include "base/units.h"
#include "engine/text/tokenizer.h"

namespace millrace {

enum class Role { kSystem, kUser, kAssistant, kTool };
enum class ThinkingEffort { kLow, kHigh, kMax };
enum class ToolChoice { kAuto, kRequired, kNone };
enum class ResponseFormat { kText, kJsonObject, kJsonSchema };

std::string_view name_of(Role role);
std::string_view name_of(ThinkingEffort effort);

struct ContentPart {
  std::string text;
  // Where the request has this image. Until read_images() has made `image` of it, the text is its data.
  std::string image_source;
  std::shared_ptr<const Image> image;

  bool is_text() const { return image_source.empty() && !image; }
};

struct ToolCall {
  // Pairs the call with its result, and never reaches the prompt.
  std::string id;
  std::string name;
  // The text of a JSON object. Anything else is shown to the model as it is.
  std::string arguments;
};

struct ChatMessage {
  Role role = Role::kUser;
  std::string content;
  // These follow `content`. Each is tokenized by itself, so joining two can change the ids.
  std::vector<ContentPart> parts;
  // The speaker's name; in a tool's result, that tool's. May be empty.
  std::string name;

  // For the assistant.
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
  // For a tool's result.
  std::string tool_call_id;
  // For the system: declares further tools at this point, in place of any content. As ChatRequest::tools.
  std::string tools;
};

struct ChatRequest {
  std::vector<ChatMessage> messages;
  // The array of declarations as sorted_compact_json() spells it, or empty.
  std::string tools;
  ToolChoice tool_choice = ToolChoice::kAuto;
  ResponseFormat response_format = ResponseFormat::kText;
  // For kJsonSchema, as sorted_compact_json() spells it.
  std::string response_schema = "null";
  bool thinking = true;
  // Without one, the prompt has no note on effort.
  std::optional<ThinkingEffort> thinking_effort = ThinkingEffort::kMax;
  bool add_generation_prompt = true;
  // The last message is the assistant's and stays open, in place of a generation prompt.
  bool continues_last_message = false;

  // Whether the prompt ends within the reasoning.
  bool begins_thinking() const;
};

// As K3.1's format has it.
void join_text_parts(ChatRequest& request);

// Takes "low", "high" or "max", or "none" to turn thinking off. Anything else is an Error.
void set_reasoning_effort(ChatRequest& request, std::string_view effort);

// A stretch of the prompt that is tokenized by itself.
struct Segment {
  std::string text;
  // Only for the format's own markers and for image prompts, so that no message can forge structure.
  bool allow_special = false;

  bool operator==(const Segment&) const = default;
};

// No prompt that fits the model's context passes these: a segment takes a token or more, and a token at most 256 bytes.
inline constexpr size_t kMaxSegments = 2'000'000;
inline constexpr uint64_t kMaxPromptBytes = 256 * kMiB;

std::vector<Segment> render_chat(const ChatRequest& request);
std::vector<TokenId> encode_chat(const Tokenizer& tokenizer, const ChatRequest& request);

struct ChatPrompt {
  std::vector<TokenId> ids;
  // Ascending lengths that a later prompt is likely to share: the tools and the system's messages, all messages but the
  // last, and all of them.
  std::vector<size_t> marks;
  PromptShape shape;
  std::vector<PromptImage> images;
};

// Appends the text that announces an image, and its positions.
void append_image(const Tokenizer& tokenizer, const std::shared_ptr<const Image>& image, ChatPrompt& prompt);
// With one token for each image, as users give and see a prompt.
std::vector<TokenId> unexpanded_ids(PromptView prompt);

// `context_tokens` is as in Tokenizer::encode().
ChatPrompt encode_marked_chat(const Tokenizer& tokenizer, const ChatRequest& request,
                              size_t context_tokens = kAnyContext);

// The special tokens that give a chat its structure.
struct ChatMarkers {
  // A tokenizer that lacks one is an Error.
  static ChatMarkers of(const Tokenizer& tokenizer);

  TokenId open;
  TokenId close;
  TokenId separator;
  TokenId end_of_message;
  TokenId end_of_sequence;

  bool ends_turn(TokenId id) const { return id == end_of_message || id == end_of_sequence; }
};

struct TagAttribute {
  std::string_view key;
  std::string_view value;
};

// Spells tags with the ids that they have in a prompt.
class TagEncoder {
 public:
  explicit TagEncoder(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  TagEncoder& open(std::string_view tag, std::initializer_list<TagAttribute> attributes = {});
  TagEncoder& close(std::string_view tag);
  TagEncoder& end_message();
  std::vector<TokenId> ids() { return std::move(ids_); }

 private:
  const Tokenizer& tokenizer_;
  std::vector<TokenId> ids_;
};

// The tags between a reply's reasoning and its answer.
std::vector<TokenId> encode_end_of_reasoning(const Tokenizer& tokenizer);

// What ends a reply, besides the checkpoint's own stop tokens.
std::vector<TokenId> stop_tokens_of(const Tokenizer& tokenizer, bool is_chat);

}  // namespace millrace
