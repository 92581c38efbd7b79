#include "engine/text/chat_format.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "base/error.h"
#include "engine/text/json.h"

namespace millrace {
namespace {

constexpr std::string_view kOpen = "<|open|>";
constexpr std::string_view kClose = "<|close|>";
constexpr std::string_view kSeparator = "<|sep|>";
constexpr std::string_view kEndOfMessage = "<|end_of_msg|>";

// The model was trained on these exact words.
constexpr std::string_view kToolsNote = "# Tools\nHere are the available tools, described in JSONSchema.\n\n";
constexpr std::string_view kMoreToolsNote =
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\nHere are the specs for the extended tools.\n\n";
constexpr std::string_view kEffortNote =
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`.";
constexpr std::string_view kToolsRequiredNote =
    "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.";
constexpr std::string_view kToolsForbiddenNote =
    "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.";
constexpr std::string_view kFormatNote =
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting.";
constexpr std::string_view kSchemaNote = "\nThe JSON data must match the following schema:\n";

std::string with_json_block(std::string_view introduction, std::string_view json) {
  return fmt::format("{}```json\n{}\n```", introduction, json);
}

std::string escape_attribute(std::string_view value) {
  std::string escaped;
  for (const char character : value) {
    if (character == '&' || character == '"') {
      escaped += character == '&' ? "&amp;" : "&quot;";
    } else {
      escaped += character;
    }
  }
  return escaped;
}

std::string announcement_of(const Image& image) {
  return fmt::format("<|media_begin|>image {}x{}<|media_content|><|media_pad|><|media_end|>", image.width,
                     image.height);
}

// `add` takes a segment's text, and whether it is a marker.
template <typename Add>
void spell_tag(std::string_view marker, std::string_view tag, std::initializer_list<TagAttribute> attributes, Add add) {
  add(marker, true);
  add(tag, false);
  for (const TagAttribute& attribute : attributes) {
    add(fmt::format(" {}", attribute.key), false);
    add("=\"", false);
    add(escape_attribute(attribute.value), false);
    add("\"", false);
  }
  add(kSeparator, true);
}

class Renderer {
 public:
  // Takes each segment as it is made, so that a prompt that is too long never exists whole. Returns the prompt's length
  // so far, in the unit that shape() is to have.
  using Sink =
      std::function<size_t(std::string_view text, bool allow_special, const std::shared_ptr<const Image>& image)>;

  Renderer(const ChatRequest& request, size_t context_tokens, Sink sink)
      : request_(request), context_tokens_(context_tokens), sink_(std::move(sink)) {}

  void render() {
    add_leading_notes();
    add_messages();
    shape_.messages_end = length_;
    add_trailing_notes();
    shape_.has_trailing_notes = length_ > shape_.messages_end;
    if (request_.continues_last_message) {
      add_open_message(request_.messages.back());
    } else if (request_.add_generation_prompt) {
      open("message", {{"role", "assistant"}});
      open(request_.thinking ? "think" : "response");
    }
  }

  const PromptShape& shape() const { return shape_; }

 private:
  struct ToolResult {
    const ChatMessage* message;
    // The position of the call with its id.
    size_t call = 0;
  };

  void add_segment(std::string_view text, bool allow_special, const std::shared_ptr<const Image>& image = nullptr) {
    if (text.empty()) return;
    if (segments_++ == kMaxSegments) fail("the chat needs more than {} tokens; shorten it", kMaxSegments);
    // Every result repeats its tool's name, so a prompt can be far larger than its request.
    prompt_bytes_ += text.size();
    if (prompt_bytes_ > kMaxPromptBytes) fail("the chat is larger than {}; shorten it", format_bytes(kMaxPromptBytes));
    length_ = sink_(text, allow_special, image);
  }
  auto segment_adder() {
    return [this](std::string_view text, bool is_marker) { add_segment(text, is_marker); };
  }
  void add_plain(std::string_view text) { add_segment(text, false); }
  void add_marker(std::string_view text) { add_segment(text, true); }

  void open(std::string_view tag, std::initializer_list<TagAttribute> attributes = {}) {
    spell_tag(kOpen, tag, attributes, segment_adder());
  }

  void close(std::string_view tag) { spell_tag(kClose, tag, {}, segment_adder()); }

  void close_message() {
    close("message");
    add_marker(kEndOfMessage);
  }

  void add_content(const ChatMessage& message) {
    add_plain(message.content);
    for (const ContentPart& part : message.parts) {
      require(part.image || part.is_text(), "a chat's images are read before it is rendered");
      part.image ? add_segment(announcement_of(*part.image), true, part.image) : add_plain(part.text);
    }
  }

  void add_note(std::string_view type, std::string_view text) {
    open("message", {{"role", "system"}, {"type", type}});
    add_plain(text);
    close_message();
  }

  void add_leading_notes() {
    if (!request_.tools.empty()) add_note("tool-declare", with_json_block(kToolsNote, request_.tools));
    if (request_.thinking && request_.thinking_effort) {
      add_note("thinking-effort", fmt::format(kEffortNote, name_of(*request_.thinking_effort)));
    }
  }

  void add_trailing_notes() {
    if (request_.tool_choice == ToolChoice::kRequired) add_note("tool-choice", kToolsRequiredNote);
    if (request_.tool_choice == ToolChoice::kNone) add_note("tool-choice", kToolsForbiddenNote);
    if (request_.response_format == ResponseFormat::kJsonObject) {
      add_note("response-format", fmt::format(kFormatNote, "json_object"));
    }
    if (request_.response_format == ResponseFormat::kJsonSchema) {
      add_note("response-format",
               fmt::format(kFormatNote, "json_schema") + with_json_block(kSchemaNote, request_.response_schema));
    }
  }

  void add_messages() {
    std::vector<ToolResult> results;
    bool is_preamble = true;
    const size_t whole_messages = request_.messages.size() - (request_.continues_last_message ? 1 : 0);
    for (const ChatMessage& message : std::span(request_.messages).first(whole_messages)) {
      shape_.is_last_from_user = message.role == Role::kUser;
      if (is_preamble) shape_.preamble_end = length_;
      is_preamble = is_preamble && message.role == Role::kSystem;
      if (message.role == Role::kTool) {
        results.push_back({&message});
      } else {
        add_results(results);
        results.clear();
        shape_.history_end = length_;
        add_message(message);
      }
    }
    if (!results.empty()) shape_.history_end = length_;
    add_results(results);
  }

  void add_message(const ChatMessage& message) {
    if (message.role == Role::kSystem && !message.tools.empty()) {
      add_note("tool-declare", with_json_block(kMoreToolsNote, message.tools));
      return;
    }
    if (message.name.empty()) {
      open("message", {{"role", name_of(message.role)}});
    } else {
      open("message", {{"role", name_of(message.role)}, {"name", message.name}});
    }
    if (message.role == Role::kAssistant) {
      add_channels(message);
    } else {
      add_content(message);
    }
    close_message();
  }

  void add_open_message(const ChatMessage& message) {
    open("message", {{"role", "assistant"}});
    if (!request_.begins_thinking()) return add_up_to_content(message);
    open("think");
    add_plain(message.reasoning);
  }

  void add_up_to_content(const ChatMessage& message) {
    if (request_.thinking) {
      open("think");
      add_plain(message.reasoning);
      close("think");
    }
    open("response");
    add_content(message);
  }

  void add_channels(const ChatMessage& message) {
    add_up_to_content(message);
    close("response");

    calls_ = message.tool_calls;
    call_positions_.clear();
    results_ = 0;
    if (calls_.empty()) return;
    open("tools");
    for (size_t position = 0; position < calls_.size(); ++position) {
      const ToolCall& call = calls_[position];
      if (!call.id.empty()) call_positions_.emplace(call.id, position);
      open("call", {{"tool", call.name}, {"index", std::to_string(position + 1)}});
      add_arguments(call);
      close("call");
    }
    close("tools");
  }

  void add_arguments(const ToolCall& call) {
    if (call.arguments.empty()) return;
    // Each argument takes more than ten segments, so the sink refuses the prompt before this many are rendered.
    const size_t most_members = (context_tokens_ + Tokenizer::kCountedBeyondContext) / 10;
    const auto members = split_json_object(call.arguments, fmt::format("a call of {}", quote(call.name)), most_members);
    if (!members) {
      open("json", {{"type", "object"}});
      add_plain(call.arguments);
      close("json");
      return;
    }
    for (const JsonMember& member : *members) {
      open("argument", {{"key", member.key}, {"type", name_of(member.type)}});
      add_plain(member.text);
      close("argument");
    }
  }

  // Puts the results in the order of their calls, unless one of them has no call.
  bool sort_by_call(std::vector<ToolResult>& results) const {
    for (ToolResult& result : results) {
      const auto found = call_positions_.find(result.message->tool_call_id);
      if (found == call_positions_.end()) return false;
      result.call = found->second;
    }
    std::stable_sort(results.begin(), results.end(), [](const auto& a, const auto& b) { return a.call < b.call; });
    return true;
  }

  std::string_view name_of_unmatched(const ChatMessage& result) const {
    if (!result.name.empty()) return result.name;
    if (results_ < calls_.size()) return calls_[results_].name;
    fail("the result with the id {} is of an unknown tool; give it the id of a call in the assistant's turn before it",
         quote(result.tool_call_id));
  }

  // Takes consecutive tool messages.
  void add_results(std::vector<ToolResult>& results) {
    const bool matched = sort_by_call(results);
    for (const ToolResult& result : results) {
      const std::string_view name = matched ? calls_[result.call].name : name_of_unmatched(*result.message);
      open("message", {{"role", "tool"}, {"tool", name}, {"index", std::to_string(++results_)}});
      add_content(*result.message);
      close_message();
    }
  }

  const ChatRequest& request_;
  size_t context_tokens_;
  Sink sink_;
  size_t segments_ = 0;
  size_t length_ = 0;
  PromptShape shape_;
  uint64_t prompt_bytes_ = 0;

  // The latest assistant message's calls, and how many results have followed it.
  std::span<const ToolCall> calls_;
  std::map<std::string_view, size_t> call_positions_;
  size_t results_ = 0;
};

}  // namespace

std::string_view name_of(Role role) {
  constexpr std::array kNames = {"system", "user", "assistant", "tool"};
  return kNames[static_cast<size_t>(role)];
}

std::string_view name_of(ThinkingEffort effort) {
  constexpr std::array kNames = {"low", "high", "max"};
  return kNames[static_cast<size_t>(effort)];
}

bool ChatRequest::begins_thinking() const {
  if (!thinking || !continues_last_message) return thinking;
  const auto is_empty = [](const ContentPart& part) { return part.is_text() && part.text.empty(); };
  return messages.back().content.empty() && std::ranges::all_of(messages.back().parts, is_empty);
}

void join_text_parts(ChatRequest& request) {
  for (ChatMessage& message : request.messages) {
    std::vector<ContentPart> joined;
    for (ContentPart& part : std::exchange(message.parts, {})) {
      if (!part.is_text() || (!joined.empty() && !joined.back().is_text())) {
        joined.push_back(std::move(part));
      } else {
        (joined.empty() ? message.content : joined.back().text) += part.text;
      }
    }
    message.parts = std::move(joined);
  }
}

void set_reasoning_effort(ChatRequest& request, std::string_view effort) {
  if (effort == "none") {
    request.thinking = false;
    return;
  }
  for (const ThinkingEffort known : {ThinkingEffort::kLow, ThinkingEffort::kHigh, ThinkingEffort::kMax}) {
    if (effort != name_of(known)) continue;
    request.thinking = true;
    request.thinking_effort = known;
    return;
  }
  fail("the model has no reasoning effort {}; use none, low, high or max", quote(effort));
}

std::vector<Segment> render_chat(const ChatRequest& request) {
  std::vector<Segment> segments;
  Renderer(request, kAnyContext, [&](std::string_view text, bool allow_special, const auto& /*image*/) {
    segments.push_back({std::string(text), allow_special});
    return segments.size();
  }).render();
  return segments;
}

void append_image(const Tokenizer& tokenizer, const std::shared_ptr<const Image>& image, ChatPrompt& prompt) {
  const size_t earlier_images = prompt.images.size();
  for (const TokenId id : tokenizer.encode(announcement_of(*image), true)) {
    if (id == image->token) prompt.images.push_back({prompt.ids.size(), image});
    prompt.ids.insert(prompt.ids.end(), id == image->token ? image->positions : 1, id);
  }
  if (prompt.images.size() != earlier_images + 1)
    fail(
        "<|media_pad|> is not config.json's media_placeholder_token_id; use the checkpoint's own "
        "tokenizer_config.json");
}

std::vector<TokenId> unexpanded_ids(PromptView prompt) {
  std::vector<TokenId> ids;
  auto image = prompt.images.begin();
  for (size_t position = 0; position < prompt.tokens.size();) {
    ids.push_back(prompt.tokens[position]);
    position = image != prompt.images.end() && image->position == position ? (image++)->end() : position + 1;
  }
  return ids;
}

ChatPrompt encode_marked_chat(const Tokenizer& tokenizer, const ChatRequest& request, size_t context_tokens) {
  // A missing marker would otherwise be encoded as text.
  ChatMarkers::of(tokenizer);
  ChatPrompt prompt;
  Renderer renderer(request, context_tokens, [&](std::string_view text, bool allow_special, const auto& image) {
    image ? append_image(tokenizer, image, prompt)
          : tokenizer.append_ids(text, allow_special, context_tokens, prompt.ids);
    return prompt.ids.size();
  });
  renderer.render();
  prompt.shape = renderer.shape();
  std::set<size_t> marks = {prompt.shape.preamble_end, prompt.shape.history_end, prompt.shape.messages_end};
  marks.erase(0);
  prompt.marks.assign(marks.begin(), marks.end());
  return prompt;
}

std::vector<TokenId> encode_chat(const Tokenizer& tokenizer, const ChatRequest& request) {
  return encode_marked_chat(tokenizer, request).ids;
}

ChatMarkers ChatMarkers::of(const Tokenizer& tokenizer) {
  const auto id_of = [&](std::string_view spelling) {
    if (const auto id = tokenizer.special_id(spelling)) return *id;
    fail("tokenizer_config.json lacks the token {}, which a chat needs; use Kimi K3's own file", spelling);
  };
  return {id_of(kOpen), id_of(kClose), id_of(kSeparator), id_of(kEndOfMessage), id_of("[EOS]")};
}

TagEncoder& TagEncoder::open(std::string_view tag, std::initializer_list<TagAttribute> attributes) {
  spell_tag(kOpen, tag, attributes, [this](std::string_view text, bool is_marker) {
    tokenizer_.append_ids(text, is_marker, kAnyContext, ids_);
  });
  return *this;
}

TagEncoder& TagEncoder::close(std::string_view tag) {
  spell_tag(kClose, tag, {}, [this](std::string_view text, bool is_marker) {
    tokenizer_.append_ids(text, is_marker, kAnyContext, ids_);
  });
  return *this;
}

TagEncoder& TagEncoder::end_message() {
  close("message");
  tokenizer_.append_ids(kEndOfMessage, true, kAnyContext, ids_);
  return *this;
}

std::vector<TokenId> encode_end_of_reasoning(const Tokenizer& tokenizer) {
  return TagEncoder(tokenizer).close("think").open("response").ids();
}

std::vector<TokenId> stop_tokens_of(const Tokenizer& tokenizer, bool is_chat) {
  std::vector<TokenId> tokens;
  if (const auto end_of_sequence = tokenizer.special_id("[EOS]")) tokens.push_back(*end_of_sequence);
  if (is_chat) tokens.push_back(ChatMarkers::of(tokenizer).end_of_message);
  return tokens;
}

}  // namespace millrace
