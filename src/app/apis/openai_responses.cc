// The answers of OpenAI's Responses API.

#include <array>

#include "app/apis/openai.h"
#include "app/apis/protocol.h"
#include "app/apis/responses_request.h"

namespace millrace {
namespace {

using Kind = ReplyEvent::Kind;

Object copied_or(const Field& field, const Object& fallback) {
  return field.is_null() ? fallback : object_of(field.value());
}

class OpenAiResponses final : public ResponseProtocol {
 public:
  explicit OpenAiResponses(const ServedModel& model) : model_(model) {}

  ApiRequest read(const Field& body) override {
    ApiRequest api_request = read_responses_request(body, model_, tools_);
    repeated_[kToolChoice] = copied_or(body["tool_choice"], "auto");
    repeated_[kTools] = copied_or(body["tools"], Object::array());
    repeated_[kMetadata] = copied_or(body["metadata"], Object::object());
    repeated_[kInstructions] = copied_or(body["instructions"], nullptr);
    response_ = {{"id", random_id(kResponseKind)},
                 {"object", "response"},
                 {"created_at", unix_seconds()},
                 {"status", "in_progress"},
                 {"error", nullptr},
                 {"incomplete_details", nullptr},
                 {"model", read_model_name(body, model_)},
                 {"output", Object::array()},
                 {"parallel_tool_calls", !api_request.ends_after_one_call},
                 {"temperature", api_request.sampling.temperature},
                 {"top_p", api_request.sampling.top_p},
                 {"tool_choice", AnswerWriter::gap(kToolChoice)},
                 {"tools", AnswerWriter::gap(kTools)},
                 {"metadata", AnswerWriter::gap(kMetadata)},
                 {"instructions", AnswerWriter::gap(kInstructions)},
                 {"max_output_tokens", api_request.max_tokens ? Object(*api_request.max_tokens) : Object()},
                 {"store", false},
                 {"background", api_request.urgency == Urgency::kUnattended},
                 {"previous_response_id", copied_or(body["previous_response_id"], nullptr)},
                 {"usage", nullptr}};
    return api_request;
  }

  void store_as(const StoredItem& item, std::function<void()> on_end) override {
    response_.update({{"id", item.id}, {"created_at", item.created_seconds()}, {"store", true}});
    if (!item.head.empty()) response_["previous_response_id"] = Object::parse(item.head)["previous"];
    on_end_ = std::move(on_end);
  }

  const Object& response() const override { return response_; }

  void write(const Object& part_of_response, AnswerWriter& out) const override {
    out.value(part_of_response, [&](size_t gap) { fill(gap, out); });
  }

  void whole(const Job& job, AnswerWriter& out) override {
    for (const Delta& delta : deltas_of(job.choices().front())) add(job, delta, out);
    end(job, out);
    write(response_, out);
  }

  void begin(const Job& /*job*/, AnswerWriter& out) override {
    stream_ = &out;
    response_event("created");
    response_event("in_progress");
  }

  void add(const Job& /*job*/, const Delta& delta, AnswerWriter& /*out*/) override {
    const ReplyEvent& event = delta.event;
    if (event.kind == Kind::kToolCallEnd) return close_item("completed");
    if (event.kind == Kind::kToolCallBegin || (event.kind != Kind::kToolCallArguments && event.kind != open_kind_)) {
      close_item("completed");
      open_item(event);
    }
    if (event.kind == Kind::kToolCallBegin) return;
    if (is_text_call_open() || is_search_open()) return static_cast<void>(held_arguments_ += event.text);
    open_text() += event.text;
    Object fields = {{"delta", event.text}};
    if (event.kind == Kind::kContent) {
      std::vector<ScoredToken>& scores = part_scores_.back();
      scores.insert(scores.end(), delta.scores.begin(), delta.scores.end());
      new_scores_ = delta.scores.size();
      fields["logprobs"] = AnswerWriter::gap(kNewScores);
    }
    text_event("delta", fields);
  }

  // Not the whole response, which repeats the tools.
  void keep_alive(const std::optional<PromptProgress>& /*progress*/, AnswerWriter& /*out*/) override {
    Object brief = response_;
    brief["tools"] = brief["output"] = Object::array();
    brief["instructions"] = nullptr;
    event("response.in_progress", {{"response", brief}});
  }

  void end(const Job& job, AnswerWriter& /*out*/) override {
    const bool is_cut = job.choices().front().ending == Ending::kLength;
    const char* status = is_cut ? "incomplete" : "completed";
    close_item(is_call_open() ? "incomplete" : status);
    const Usage usage = job.usage();
    response_["status"] = status;
    if (is_cut) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response_["usage"] = {{"input_tokens", usage.prompt_tokens},
                          {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
                          {"output_tokens", usage.completion_tokens},
                          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
                          {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
    last_event(status);
  }

  void fail(const HttpError& error, AnswerWriter& /*out*/) override {
    if (error.status() == kCancelledStatus) {
      close_item("incomplete");
      response_["status"] = "cancelled";
      return last_event("incomplete");  // The API has no event for it.
    }
    response_["status"] = "failed";
    response_["error"] = {{"code", "server_error"}, {"message", error.what()}};
    last_event("failed");
  }

 private:
  // Each text part's scores have the next number after these.
  enum Gap : size_t { kToolChoice, kTools, kMetadata, kInstructions, kNewScores, kFirstPartScores };

  Object& item() { return response_["output"].back(); }
  Object& part() { return item()["content"].back(); }
  bool is_call_open() const { return open_kind_ == Kind::kToolCallBegin; }
  bool is_text_call_open() { return is_call_open() && item().contains("input"); }
  bool is_search_open() { return is_call_open() && item().contains("execution"); }
  const char* open_key() { return is_text_call_open() ? "input" : is_call_open() ? "arguments" : "text"; }
  std::string& open_text() { return (is_call_open() ? item() : part())[open_key()].get_ref<std::string&>(); }

  void fill(size_t gap, AnswerWriter& out) const {
    if (gap < repeated_.size()) return out.value(repeated_[gap]);
    if (gap == kNewScores)
      return write_logprobs(model_.tokenizer, std::span(part_scores_.back()).last(new_scores_), out);
    write_logprobs(model_.tokenizer, part_scores_[gap - kFirstPartScores], out);
  }

  void event(const std::string& type, const Object& fields) {
    if (stream_ == nullptr) return;
    Object value = {{"type", type}, {"sequence_number", events_++}};
    value.update(fields);
    stream_->named_event(value, [&](size_t gap) { fill(gap, *stream_); });
  }

  void response_event(const std::string& name) { event("response." + name, {{"response", response_}}); }

  void last_event(const std::string& name) {
    if (on_end_) on_end_();
    response_event(name);
  }

  // It is the same when a restart writes the response again, and leads to the response.
  std::string next_item_id(std::string_view start) const {
    const std::string name = response_["id"].get<std::string>().substr(kResponseKind.size());
    return fmt::format("{}{}{:x}", start, name, response_["output"].size());
  }

  void item_event(const std::string& name) {
    event("response.output_item." + name, {{"output_index", response_["output"].size() - 1}, {"item", item()}});
  }

  void inner_event(const std::string& name, Object fields) {
    fields.update({{"item_id", item()["id"]}, {"output_index", response_["output"].size() - 1}});
    if (!is_call_open()) fields["content_index"] = 0;
    event("response." + name, fields);
  }

  void text_event(const char* stage, const Object& fields) {
    const std::string kind = is_text_call_open() ? "custom_tool_call_input"
                             : is_call_open()    ? "function_call_arguments"
                                                 : part()["type"].get<std::string>();
    inner_event(kind + "." + stage, fields);
  }

  void open_item(const ReplyEvent& first) {
    open_kind_ = first.kind;
    Object& output = response_["output"];
    const Object none = Object::array();
    if (is_call_open()) {
      const auto known = tools_.find(first.text);
      const ToolOrigin tool = known != tools_.end() ? known->second : ToolOrigin{first.text};
      output.push_back({{"id", next_item_id(tool.takes_text ? "ctc_" : "fc_")},
                        {"type", tool.takes_text ? "custom_tool_call" : "function_call"},
                        {"call_id", first.call_id},
                        {"name", tool.name},
                        {tool.takes_text ? "input" : "arguments", ""}});
      if (!tool.group.empty()) item()["namespace"] = tool.group;
      if (tool.searches_tools) {
        item().erase("name");
        item().update({{"type", "tool_search_call"}, {"execution", "client"}, {"arguments", Object::object()}});
      }
    } else if (first.kind == Kind::kReasoning) {
      output.push_back({{"id", next_item_id("rs_")}, {"type", "reasoning"}, {"summary", none}, {"content", none}});
    } else {
      output.push_back({{"id", next_item_id("msg_")}, {"type", "message"}, {"role", "assistant"}, {"content", none}});
    }
    item()["status"] = "in_progress";
    item_event("added");
    if (is_call_open()) return;
    if (first.kind == Kind::kReasoning) {
      item()["content"].push_back({{"type", "reasoning_text"}, {"text", ""}});
    } else {
      const Object scores = AnswerWriter::gap(kFirstPartScores + part_scores_.size());
      part_scores_.emplace_back();
      item()["content"].push_back({{"type", "output_text"}, {"text", ""}, {"annotations", none}, {"logprobs", scores}});
    }
    inner_event("content_part.added", {{"part", part()}});
  }

  void close_text() {
    if (is_text_call_open()) {
      const auto members = split_json_object(std::exchange(held_arguments_, {}), "the call");
      if (members && !members->empty()) open_text() = members->front().text;
      text_event("delta", {{"delta", open_text()}});
    }
    Object fields = {{open_key(), open_text()}};
    if (is_call_open() && !is_text_call_open()) fields["name"] = item()["name"];
    if (open_kind_ == Kind::kContent) fields["logprobs"] = part()["logprobs"];
    text_event("done", fields);
    if (!is_call_open()) inner_event("content_part.done", {{"part", part()}});
  }

  void close_item(const char* status) {
    if (!open_kind_) return;
    if (is_search_open()) {
      item()["arguments"] = arguments_object(std::exchange(held_arguments_, {}));
    } else {
      close_text();
    }
    item()["status"] = status;
    open_kind_.reset();
    item_event("done");
  }

  const ServedModel& model_;
  ToolOrigins tools_;
  std::string held_arguments_;      // Of the open call, if they are sent whole.
  AnswerWriter* stream_ = nullptr;  // Without one, events only build the response.
  Object response_;
  std::function<void()> on_end_;
  std::array<Object, kNewScores> repeated_;  // From the request.
  std::vector<std::vector<ScoredToken>> part_scores_;
  size_t new_scores_ = 0;          // At the end of the last part's.
  std::optional<Kind> open_kind_;  // Of the event that began the last item.
  size_t events_ = 0;
};

}  // namespace

std::unique_ptr<ResponseProtocol> make_response_protocol(const ServedModel& model) {
  return std::make_unique<OpenAiResponses>(model);
}

}  // namespace millrace
