#include "app/cli/server_client.h"

#include <nlohmann/json.hpp>

#include "app/cli/running_servers.h"
#include "app/cli/served_engine.h"
#include "app/cli/server_call.h"
#include "app/terminal/console.h"
#include "storage/hub/url.h"

namespace millrace {
namespace {

using Fields = nlohmann::json;

constexpr double kAskForHealthSeconds = 5;

bool wants_exact_output(const GenerationOptions& options) { return options.engine.trunk_matrices != MatrixForm::kInt8; }

std::optional<RunningServer> find_matching_server(const GenerationOptions& options) {
  std::optional<RunningServer> server = find_running_server(options.engine.model_root);
  return server && server->is_exact == wants_exact_output(options) ? server : std::nullopt;
}

// As people write it: with or without the scheme, and perhaps as an OpenAI client's base URL.
std::string parse_server_url(const std::string& given) {
  std::string url = given.find("://") == std::string::npos ? "http://" + given : given;
  if (const std::optional<Url> parsed = Url::parse(url); !parsed || !parsed->query.empty())
    fail("{} is not auto, or an address such as http://127.0.0.1:8000", quote(given));
  if (url.ends_with('/')) url.pop_back();
  if (url.ends_with("/v1")) url.resize(url.size() - 3);
  return url;
}

template <typename Value>
void add_if_given(Fields& body, const char* name, const std::optional<Value>& value) {
  if (value) body[name] = *value;
}

void add_sampling(Fields& body, const SamplingWishes& sampling) {
  add_if_given(body, "temperature", sampling.temperature);
  add_if_given(body, "top_k", sampling.top_k);
  add_if_given(body, "top_p", sampling.top_p);
  add_if_given(body, "min_p", sampling.min_p);
  add_if_given(body, "seed", sampling.seed);
}

Fields messages_of(const ChatRequest& chat) {
  Fields messages = Fields::array();
  for (const ChatMessage& message : chat.messages) {
    Fields added = {{"role", name_of(message.role)}, {"content", message.content}};
    if (!message.reasoning.empty()) added["reasoning_content"] = message.reasoning;
    if (!message.parts.empty()) added["content"] = Fields::array();
    for (const ContentPart& part : message.parts) {
      added["content"].push_back(part.is_text() ? Fields{{"type", "text"}, {"text", part.text}}
                                                : Fields{{"type", "image_url"}, {"image_url", {{"url", part.text}}}});
    }
    messages.push_back(std::move(added));
  }
  return messages;
}

Fields value_at(const Fields& fields, const char* pointer) {
  return fields.is_object() ? fields.value(Fields::json_pointer(pointer), Fields()) : Fields();
}

size_t count_at(const Fields& fields, const char* pointer) {
  const Fields value = value_at(fields, pointer);
  return value.is_number_unsigned() ? value.get<size_t>() : 0;
}

std::string text_at(const Fields& fields, const char* pointer) {
  const Fields value = value_at(fields, pointer);
  return value.is_string() ? value.get<std::string>() : "";
}

void fail_if_refused(const Fields& answer) {
  if (const std::string message = text_at(answer, "/error/message"); !message.empty())
    fail("at the server, {}", message);
}

// Prints a stream's chunks, and collects the reply.
class ChunkReader {
 public:
  // Returns whether it had any news.
  bool take(const Fields& chunk) {
    fail_if_refused(chunk);
    if (chunk.contains("usage")) usage = chunk["usage"];
    if (const std::string reason = text_at(chunk, "/choices/0/finish_reason"); !reason.empty())
      reply.finish_reason = reason == "length" ? FinishReason::kLength : FinishReason::kStop;
    if (chunk.contains("prompt_progress")) {
      const Fields& progress = chunk["prompt_progress"];
      console().show_status(fmt::format("prompt: {} of {} tokens, {} left", count_at(progress, "/processed"),
                                        count_at(progress, "/total"),
                                        format_duration(progress.value("seconds_left", 0.0))));
      return true;
    }
    const std::string reasoning = text_at(chunk, "/choices/0/delta/reasoning_content");
    const std::string content = text_at(chunk, "/choices/0/delta/content") + text_at(chunk, "/choices/0/text");
    reply.message.reasoning += reasoning;
    reply.message.content += content;
    if (!reasoning.empty()) printer.show({ReplyEvent::Kind::kReasoning, reasoning});
    if (!content.empty()) printer.show({ReplyEvent::Kind::kContent, content});
    return !reasoning.empty() || !content.empty();
  }

  EventPrinter printer;
  ServedReply reply;
  Fields usage = Fields::object();
};

}  // namespace

ServerClient::ServerClient(std::string url, std::string api_key, const GenerationOptions& options)
    : url_(std::move(url)), api_key_(std::move(api_key)), options_(options) {
  const InterruptScope interrupts;
  const Fields models = get("/v1/models");
  fail_if_refused(models);
  if (text_at(models, "/data/0/owned_by") != "millrace") fail("{} is not a Millrace server; check --server", url_);
  model_name_ = text_at(models, "/data/0/id");
}

Fields ServerClient::get(std::string_view path) const {
  std::string text;
  call_server({url_, path, api_key_}, [&](std::string_view line) { text += line; });
  return Fields::parse(text, nullptr, false);
}

void ServerClient::show_waiting() const {
  const Fields health = get("/health");
  const std::string fault = text_at(health, "/fault");
  const bool is_loading = health.is_object() && health.contains("loaded");
  console().show_status(!fault.empty() ? "the server holds all work: " + fault
                        : is_loading   ? "the server is loading the model"
                                       : "waiting for the server");
}

ServedReply ServerClient::answer(const StoredConversation& conversation) const {
  Fields body = {{"messages", messages_of(conversation.chat())}};
  add_sampling(body, conversation.sampling);
  if (!conversation.effort.empty()) body["reasoning_effort"] = conversation.effort;
  // As text, so that its numbers keep their spelling.
  add_if_given(body, "json_schema", conversation.json_schema);
  add_if_given(body, "max_tokens", conversation.max_tokens);
  add_if_given(body, "thinking_budget", conversation.thinking_budget_tokens);
  return stream("/v1/chat/completions", std::move(body));
}

ServedReply ServerClient::continue_text(const Fields& prompt, size_t max_tokens) const {
  Fields body = {{"prompt", prompt}, {"max_tokens", max_tokens}};
  add_sampling(body, options_.sampling);
  return stream("/v1/completions", std::move(body));
}

ServedReply ServerClient::stream(std::string_view path, Fields body) const {
  body.update({{"stream", true},
               {"stream_options", {{"include_usage", true}}},
               {"return_progress", true},
               {"store", !options_.state.writes_nothing()}});
  const InterruptScope interrupts;
  console().announce("waiting for the server");
  const Stopwatch time;
  ChunkReader reader;
  Stopwatch silence;
  const auto take_line = [&](std::string_view line) {
    constexpr std::string_view kData = "data: ";
    const Fields chunk = Fields::parse(line.substr(line.starts_with(kData) ? kData.size() : 0), nullptr, false);
    if (!chunk.is_object()) return;
    const bool has_news = reader.take(chunk);
    if (!has_news && silence.seconds() < kAskForHealthSeconds) return;
    if (!has_news) show_waiting();
    silence = {};
  };
  const std::shared_ptr<void> end_line(nullptr, [](void*) { console().end_line(); });
  try {
    call_server({url_, path, api_key_, body.dump(-1, ' ', false, Fields::error_handler_t::replace)}, take_line);
    if (reader.reply.finish_reason == FinishReason::kInterrupted)
      fail("the server at {} broke off its answer; send the same again, which goes on with it", url_);
  } catch (const Cancelled&) {
    reader.reply.finish_reason = FinishReason::kInterrupted;
  }
  reader.printer.finish();
  reader.reply.tokens = count_at(reader.usage, "/completion_tokens");
  if (options_.stats && !reader.usage.empty()) {
    console().note(fmt::format("prompt: {} tokens ({} reused); reply: {} tokens; {} in all",
                               count_at(reader.usage, "/prompt_tokens"),
                               count_at(reader.usage, "/prompt_tokens_details/cached_tokens"), reader.reply.tokens,
                               format_duration(time.seconds())));
  }
  return std::move(reader.reply);
}

void ServerChoice::declare(Options& options) {
  options.option("--server", "URL", "Have this server write the reply; auto is your own of this model, if one runs",
                 [this](const std::string& given) {
                   is_auto_ = lower_case(given) == "auto";
                   if (!is_auto_) url_ = parse_server_url(given);
                 });
  declare_api_key(options, api_key_, "That server's key");
}

void ServerChoice::check(const GenerationOptions& options, std::string_view local_option) const {
  if (!wants_exact_output(options)) local_option = "--spine int8";
  if (url_ && !local_option.empty()) fail("{} needs the model in this process; drop it or --server", local_option);
}

std::optional<ServerClient> ServerChoice::connect(const GenerationOptions& options,
                                                  std::string_view local_option) const {
  if (url_) {
    ServerClient client(*url_, api_key_, options);
    const std::optional<ModelFamily> family = options.engine.named_family;
    if ((family || options.is_demo) &&
        client.model_name() != served_name(options.is_demo, family.value_or(ModelFamily::kK3)))
      fail("the server at {} has {}; drop --model and --demo, or --server", *url_, quote(client.model_name()));
    if (!options.is_demo && options.engine.model_root != usual_model_root(family))
      console().note(fmt::format("--model-root has no effect, since {} answers", client.description()));
    return client;
  }
  const std::optional<RunningServer> server =
      is_auto_ && local_option.empty() ? find_matching_server(options) : std::nullopt;
  if (!server) return std::nullopt;
  return ServerClient(server->url, api_key_, options);
}

void mention_running_server(const GenerationOptions& options, std::string_view local_option) {
  const std::optional<RunningServer> server = find_matching_server(options);
  if (!server) return;
  console().note(fmt::format(
      "a server at {} has this model, and the two will compete for memory and drives; {}", server->url,
      local_option.empty() ? "--server auto uses that one" : fmt::format("{} cannot use it", local_option)));
}

}  // namespace millrace
