#include "server/routes.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/parsing.h"
#include "server/page.h"
#include "server/token_routes.h"

namespace millrace {
namespace {

constexpr std::string_view kJson = "application/json";
constexpr double kConnectionCheckSeconds = 0.1;
constexpr double kProgressSeconds = 0.25;
constexpr int kClientLeft = 499;

void expect_method(HttpExchange& exchange, std::string_view method) {
  if (exchange.method() == method || (method == "GET" && exchange.method() == "HEAD")) return;
  exchange.add_header("Allow", method);
  throw HttpError(405,
                  fmt::format("{} does not take {}; use {}", quote(exchange.path()), quote(exchange.method()), method));
}

Json read_json(HttpExchange& exchange) {
  expect_method(exchange, "POST");
  const std::string_view encoding = exchange.header("Content-Encoding").value_or("identity");
  if (encoding != "identity")
    throw HttpError(415, fmt::format("the body is encoded as {}; send it plain", quote(encoding)));
  // Windows begins the files that it saves with a byte-order mark.
  const std::string body = exchange.read_body();
  return parse_json(std::string_view(body).substr(byte_order_mark_bytes(body)), "the request");
}

Ask read_ask(HttpExchange& exchange, Protocol& protocol) {
  return protocol.read(Field(read_json(exchange), "").required());
}

void send_page(HttpExchange& exchange) {
  exchange.add_header("Content-Security-Policy",
                      "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
                      "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'");
  exchange.respond(200, "text/html; charset=utf-8", web_page());
}

// However the client's thread leaves, the job stops.
struct Abandon {
  void operator()(Job* job) const { job->abandon(); }
};

}  // namespace

void Routes::count(const HttpExchange& exchange, int status) {
  if (exchange.path().starts_with("/v1/"))
    metrics_.update([&](Metrics::Figures& figures) { ++figures.answers[status]; });
}

void Routes::serve(HttpExchange& exchange) {
  try {
    count(exchange, route(exchange));
  } catch (const Disconnected&) {
    count(exchange, kClientLeft);
    throw;
  } catch (const HttpError&) {
    throw;
  } catch (const Error& error) {
    throw HttpError(400, error.what());
  } catch (const std::exception& error) {
    if (exchange.has_begun_answer()) throw;
    throw HttpError(500, fmt::format("the server failed: {}; report this", error.what()));
  }
}

void Routes::refuse(HttpExchange& exchange, const HttpError& error) {
  count(exchange, error.status());
  if (error.status() == 401) exchange.add_header("WWW-Authenticate", "Bearer");
  if (error.status() == 429 || error.status() == 503) exchange.add_header("Retry-After", "10");
  const bool is_anthropic = exchange.path().starts_with("/v1/messages") || exchange.header("Anthropic-Version");
  exchange.respond(error.status(), kJson, spell(is_anthropic ? anthropic_error(error) : openai_error(error)));
}

int Routes::route(HttpExchange& exchange) {
  static const std::map<std::string_view, std::unique_ptr<Protocol> (*)(const ServedModel&)> protocols = {
      {"/v1/chat/completions", make_openai_chat},
      {"/v1/completions", make_openai_completions},
      {"/v1/responses", make_openai_responses},
      {"/v1/messages", make_anthropic_messages}};
  access_.check_caller(exchange);
  const std::string_view path = exchange.path();
  if (exchange.method() == "OPTIONS") {
    exchange.respond(204, "", "");
    return 204;
  }
  if (path != "/" && path != "/health") access_.check_key(exchange);
  if (const auto protocol = protocols.find(path); protocol != protocols.end())
    return generate(exchange, *protocol->second(model_));

  if (path == "/v1/messages/count_tokens") {
    const Ask ask = read_ask(exchange, *make_anthropic_messages(model_));
    exchange.respond(200, kJson, spell({{"input_tokens", ask.prompts.front().ids.size()}}));
  } else if (path == "/v1/models" || path.starts_with("/v1/models/")) {
    describe_models(exchange);
  } else if (path == "/tokenize" || path == "/detokenize") {
    const auto answer = path == "/tokenize" ? tokenize_request : detokenize_request;
    exchange.respond(200, kJson, spell(answer(Field(read_json(exchange), ""), model_.tokenizer)));
  } else if (path == "/tokenizer_info") {
    expect_method(exchange, "GET");
    exchange.respond(200, kJson, spell(describe_tokenizer()));
  } else if (path == "/health") {
    expect_method(exchange, "GET");
    const Metrics::Figures figures = metrics_.figures();
    exchange.respond(200, kJson, spell({{"status", "ok"}, {"running", figures.running}, {"waiting", figures.waiting}}));
  } else if (path == "/metrics") {
    expect_method(exchange, "GET");
    exchange.respond(200, "text/plain; version=0.0.4; charset=utf-8", metrics_.text());
  } else if (path == "/") {
    expect_method(exchange, "GET");
    send_page(exchange);
  } else {
    throw HttpError(
        404, fmt::format("there is no {}; use /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages",
                         quote(path)));
  }
  return 200;
}

// With the fields of both APIs. Any name leads to the one model.
void Routes::describe_models(HttpExchange& exchange) const {
  expect_method(exchange, "GET");
  const Object model = {{"id", model_.name},           {"object", "model"},     {"type", "model"},
                        {"display_name", model_.name}, {"created", started_},   {"created_at", "1970-01-01T00:00:00Z"},
                        {"owned_by", "millrace"},      {"lifecycle", "active"}, {"max_model_len", max_positions_}};
  const Object list = {{"object", "list"},
                       {"data", Object::array({model})},
                       {"has_more", false},
                       {"first_id", model_.name},
                       {"last_id", model_.name}};
  exchange.respond(200, kJson, spell(exchange.path() == "/v1/models" ? list : model));
}

int Routes::generate(HttpExchange& exchange, Protocol& protocol) {
  const std::shared_ptr<Job> job = scheduler_.submit(read_ask(exchange, protocol));
  const std::unique_ptr<Job, Abandon> watch(job.get());
  if (job->ask().streams) return stream(exchange, protocol, *job);
  for (Job::News news; !news.is_over; exchange.check_connection()) {
    news = job->wait(kConnectionCheckSeconds);
    if (news.failure) throw HttpError(*news.failure);
  }
  exchange.respond(200, kJson, protocol.whole(*job));
  return 200;
}

int Routes::stream(HttpExchange& exchange, Protocol& protocol, Job& job) const {
  exchange.send_events(protocol.begin(job));
  std::optional<PromptProgress> progress;  // Until it is sent.
  for (Stopwatch silence;; exchange.check_connection()) {
    const Job::News news = job.wait(std::min(kConnectionCheckSeconds, keep_alive_seconds_));
    std::string events;
    for (const Delta& delta : news.deltas) events += protocol.add(job, delta);
    if (news.is_over) {
      events += news.failure ? protocol.fail(*news.failure) : protocol.end(job);
      exchange.send_events(events);
      return news.failure ? news.failure->status() : 200;
    }
    if (news.progress) progress = news.progress;
    const bool has_progress = progress && protocol.shows_progress() && silence.seconds() >= kProgressSeconds;
    if (events.empty() && (has_progress || silence.seconds() >= keep_alive_seconds_))
      events = protocol.keep_alive(progress);
    if (events.empty()) continue;
    exchange.send_events(events);
    progress.reset();
    silence = {};
  }
}

}  // namespace millrace
