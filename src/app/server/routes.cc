#include "app/server/routes.h"

#include <arpa/inet.h>
#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <string_view>

#include "app/apis/ollama.h"
#include "app/server/conversation_routes.h"
#include "app/server/file_routes.h"
#include "app/server/live_answer.h"
#include "app/server/page.h"
#include "base/units.h"

namespace millrace {

namespace {

bool is_listed(const std::vector<std::string>& list, const std::string& name) {
  return std::any_of(list.begin(), list.end(),
                     [&](const std::string& item) { return item == "*" || lower_case(item) == name; });
}

std::string without_port(const std::string& host) {
  const size_t colon = host.rfind(':');
  return colon == std::string::npos || host.ends_with(']') ? host : host.substr(0, colon);
}

// Whether this is an address or a local name, which a foreign page cannot point at this machine through DNS.
bool is_fixed_name(const std::string& name) {
  in6_addr address{};
  if (name.starts_with('[') && name.ends_with(']'))
    return ::inet_pton(AF_INET6, name.substr(1, name.size() - 2).c_str(), &address) == 1;
  return name == "localhost" || ::inet_pton(AF_INET, name.c_str(), &address) == 1;
}

// Takes the same time wherever the two differ, so that timing reveals nothing of the key.
bool is_same_secret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t index = 0; index < given.size(); ++index)
    difference |= static_cast<unsigned char>(given[index] ^ secret[index % secret.size()]);
  return difference == 0;
}

}  // namespace

void AccessRules::check_caller(HttpExchange& exchange) const {
  const std::string host = lower_case(exchange.header("Host").value_or("localhost"));
  if (const std::string name = without_port(host); !is_fixed_name(name) && !is_listed(hosts, name))
    throw HttpError(403, fmt::format("this server does not go by the name {}; add it with --allow-host", quote(name)));

  const std::optional<std::string_view> given = exchange.header("Origin");
  const std::string origin = lower_case(given.value_or(""));
  if (!given || origin == "http://" + host || origin == "https://" + host) return;
  if (!is_listed(origins, origin))
    throw HttpError(403,
                    fmt::format("pages of {} may not call this server; add it with --allow-origin", quote(origin)));
  exchange.add_header("Access-Control-Allow-Origin", *given);
  exchange.add_header("Vary", "Origin");
  if (exchange.method() != "OPTIONS") return;
  exchange.add_header("Access-Control-Allow-Methods", "GET, POST, PUT, DELETE");
  exchange.add_header("Access-Control-Allow-Headers", exchange.header("Access-Control-Request-Headers").value_or(""));
}

bool AccessRules::has_key(const HttpExchange& exchange) const {
  if (api_key.empty() || is_same_secret(exchange.header("X-Api-Key").value_or(""), api_key)) return true;
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view authorization = exchange.header("Authorization").value_or("");
  return lower_case(authorization).starts_with(kScheme) &&
         is_same_secret(authorization.substr(kScheme.size()), api_key);
}

void AccessRules::check_key(const HttpExchange& exchange) const {
  if (has_key(exchange)) return;
  throw HttpError(401, "the API key is missing or wrong; send it as a bearer token or in x-api-key", "invalid_api_key");
}

namespace {

constexpr std::string_view kBeginning = "[BOS]";
constexpr std::string_view kEnd = "[EOS]";
constexpr size_t kMaxCountedTokens = kMaxJsonValues;

using IdReader = std::function<std::vector<TokenId>(const Field& body)>;
using IdWriter = std::function<void(std::span<const TokenId> ids, AnswerWriter& out)>;

void serve_ids(HttpExchange& exchange, const Tokenizer& tokenizer, RequestMemory& memory, const IdReader& read,
               const IdWriter& write) try {
  RequestMemory::Lease request_memory(memory, RequestMemory::Use::kRequest);
  RequestMemory::Lease answer_memory(memory, RequestMemory::Use::kAnswer);
  std::vector<TokenId> ids;
  read_request(exchange, {kMaxCountedTokens, tokenizer.longest_token_bytes()}, request_memory, [&](const Field& body) {
    ids = read(body);
    if (ids.size() > kMaxCountedTokens) throw PromptTooLong(kMaxCountedTokens);
    answer_memory.hold(AnswerWriter::kMostHeldBytes + ids.capacity() * sizeof(TokenId));
  });
  AnswerWriter out(exchange, AnswerWriter::Form::kJson);
  write(ids, out);
  out.flush();
} catch (const PromptTooLong&) {
  fail("the prompt has more than {} tokens; send it in parts", kMaxCountedTokens);
}

Object describe_tokenizer() { return {{"bos_token", kBeginning}, {"eos_token", kEnd}}; }

void serve_tokenize(HttpExchange& exchange, const Tokenizer& tokenizer, RequestMemory& memory) {
  // Evaluation harnesses ask for the ids of [BOS] and [EOS] by sending those spellings alone. Within a longer text they
  // stay text.
  const auto read = [&](const Field& body) {
    const Field prompt = body["prompt"].required();
    const std::string& text = prompt.text();
    return tokenizer.encode(text, text == kBeginning || text == kEnd, kMaxCountedTokens);
  };
  serve_ids(exchange, tokenizer, memory, read, [](std::span<const TokenId> ids, AnswerWriter& out) {
    out.value({{"count", ids.size()}, {"tokens", AnswerWriter::gap()}},
              [&](size_t) { out.list(ids.size(), [&](size_t index) { out.raw(std::to_string(ids[index])); }); });
  });
}

void serve_detokenize(HttpExchange& exchange, const Tokenizer& tokenizer, RequestMemory& memory) {
  const auto read = [&](const Field& body) {
    return read_token_ids(body["tokens"].required(), tokenizer.vocab_size());
  };
  serve_ids(exchange, tokenizer, memory, read, [&](std::span<const TokenId> ids, AnswerWriter& out) {
    out.value({{"prompt", AnswerWriter::gap()}}, [&](size_t) { out.decoded(tokenizer, ids); });
  });
}

// Anthropic's. Clients count a prompt to learn whether it fits, so it may be longer than the context.
void serve_count_tokens(HttpExchange& exchange, ServedModel model, RequestMemory& memory) {
  model.context_tokens = kMaxCountedTokens;
  const auto read = [&](const Field& body) {
    return std::move(read_anthropic_request(body, model).prompts.front().ids);
  };
  serve_ids(exchange, model.tokenizer, memory, read, [](std::span<const TokenId> ids, AnswerWriter& out) {
    out.value({{"input_tokens", ids.size()}});
  });
}

bool is_within(std::string_view path, std::string_view collection) {
  return path == collection || (path.starts_with(collection) && path[collection.size()] == '/');
}

}  // namespace

void Routes::count(const HttpExchange& exchange, int status) {
  if (exchange.path().starts_with("/v1/") || exchange.path().starts_with("/api/"))
    metrics_.update([&](Metrics::Figures& figures) { ++figures.answers[status]; });
}

void Routes::serve(HttpExchange& exchange) {
  try {
    count(exchange, route(exchange));
  } catch (const Disconnected&) {
    count(exchange, kCancelledStatus);
    throw;
  } catch (const HttpError&) {
    throw;
  } catch (const Error& error) {
    throw HttpError(400, error.what());
  } catch (const std::exception& error) {
    if (exchange.has_begun_answer()) throw;
    if (const std::optional<std::string> shortage = describe_shortage(error))
      throw HttpError(kTryLaterStatus, *shortage);
    throw HttpError(500, fmt::format("the server failed: {}; report this", error.what()));
  }
}

void Routes::refuse(HttpExchange& exchange, const HttpError& error) {
  count(exchange, error.status());
  serving_.log(fmt::format("refused {} from {} with {}: {}",
                           quote(fmt::format("{} {}", exchange.method(), exchange.path())), exchange.client_address(),
                           error.status(), error.what()));
  if (error.status() == 401) exchange.add_header("WWW-Authenticate", "Bearer");
  if (error.status() == 429 || error.status() == 503) exchange.add_header("Retry-After", "10");
  const bool is_anthropic = exchange.path().starts_with("/v1/messages") || exchange.header("Anthropic-Version");
  exchange.respond(error.status(), kJsonType,
                   spell(is_within(exchange.path(), "/api") ? ollama_error(error)
                         : is_anthropic                     ? anthropic_error(error)
                                                            : openai_error(error)));
}

int Routes::route(HttpExchange& exchange) {
  access_.check_caller(exchange);
  const std::string_view path = exchange.path();
  if (exchange.method() == "OPTIONS") {
    exchange.respond(204, "", "");
    return 204;
  }
  if (path == "/health") return report_health(exchange);
  if (path != "/") access_.check_key(exchange);
  if (is_within(path, ResponseRoutes::kPath)) return responses_.serve(exchange);
  if (const auto protocol = make_protocol(path, serving_.model)) return generate(exchange, *protocol);
  if (path == "/api/chat" || path == "/api/generate")
    return generate(exchange, *make_ollama_protocol(serving_.model, path == "/api/chat"));
  serve_without_generating(exchange);
  return 200;
}

int Routes::report_health(HttpExchange& exchange) const {
  expect_method(exchange, "GET");
  const Metrics::Figures figures = metrics_.figures();
  const bool is_well = figures.fault.empty();
  Object health = {{"status", is_well ? "ok" : "fault"}, {"running", figures.running}, {"waiting", figures.waiting}};
  if (!figures.is_loaded) health["loaded"] = false;
  // It names folders, and anybody may ask.
  if (!is_well && access_.has_key(exchange)) health["fault"] = figures.fault;
  const int status = is_well ? 200 : kTryLaterStatus;
  exchange.respond(status, kJsonType, spell(health));
  return status;
}

// An engine that was opened again may have had less memory than the first.
ServedModel Routes::model_as_it_fits() const {
  ServedModel model = serving_.model;
  model.context_tokens = std::min(model.context_tokens, serving_.queue.context_tokens());
  return model;
}

void Routes::serve_without_generating(HttpExchange& exchange) {
  const std::string_view path = exchange.path();
  RequestMemory& memory = serving_.memory;
  if (is_within(path, kFilesPath)) return serve_files(serving_, exchange);
  if (is_within(path, BatchRoutes::kPath)) return batches_.serve(exchange);
  if (is_within(path, kConversationsPath)) return serve_conversations(serving_, responses_, exchange);
  if (is_within(path, "/api"))
    return describe_as_ollama(exchange, model_as_it_fits(), metrics_.figures().is_loaded, memory);
  if (is_within(path, "/v1/models")) return describe_models(exchange);

  if (path == "/v1/messages/count_tokens") {
    expect_method(exchange, "POST");
    serve_count_tokens(exchange, serving_.model, memory);
  } else if (path == "/tokenize" || path == "/detokenize") {
    expect_method(exchange, "POST");
    (path == "/tokenize" ? serve_tokenize : serve_detokenize)(exchange, serving_.model.tokenizer, memory);
  } else if (path == "/tokenizer_info") {
    expect_method(exchange, "GET");
    respond_json(exchange, describe_tokenizer());
  } else if (path == "/metrics") {
    expect_method(exchange, "GET");
    metrics_.update([&](Metrics::Figures& figures) { figures.request_memory_bytes = memory.held_bytes(); });
    exchange.respond(200, "text/plain; version=0.0.4; charset=utf-8", metrics_.text());
  } else if (path == "/markdown") {
    expect_method(exchange, "POST");
    serve_markdown(exchange, memory);
  } else if (path == "/") {
    expect_method(exchange, "GET");
    send_page(exchange);
  } else {
    throw no_such_path(path);
  }
}

// With the fields of both APIs. Any name leads to the one model.
void Routes::describe_models(HttpExchange& exchange) const {
  expect_method(exchange, "GET");
  const ServedModel served = model_as_it_fits();
  const Object model = {{"id", served.name},
                        {"object", "model"},
                        {"type", "model"},
                        {"display_name", served.name},
                        {"created", started_},
                        {"created_at", "1970-01-01T00:00:00Z"},
                        {"owned_by", "millrace"},
                        {"lifecycle", "active"},
                        {"max_model_len", served.context_tokens},
                        {"max_input_tokens", served.context_tokens},
                        {"context_length", served.context_tokens}};
  const Object list = {{"object", "list"},
                       {"data", Object::array({model})},
                       {"has_more", false},
                       {"first_id", served.name},
                       {"last_id", served.name}};
  exchange.respond(200, kJsonType, spell(exchange.path() == "/v1/models" ? list : model));
}

int Routes::generate(HttpExchange& exchange, Protocol& protocol) {
  expect_method(exchange, "POST");
  RequestMemory::Lease memory(serving_.memory, RequestMemory::Use::kRequest);
  std::shared_ptr<Job> job;
  read_prompt_request(exchange, serving_.model, memory,
                      [&](const Field& body) { job = serving_.queue.prepare(protocol.read(body)); });
  serving_.queue.submit(job, serving_.queue.record_for(*job));
  return answer_live(serving_, exchange, protocol, *job);
}

}  // namespace millrace
