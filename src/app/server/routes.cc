#include "app/server/routes.h"

#include <map>
#include <nlohmann/json.hpp>

#include "app/server/page.h"
#include "app/server/request_reader.h"
#include "app/server/token_routes.h"

namespace millrace {
namespace {

constexpr double kConnectionCheckSeconds = 0.1;
constexpr double kProgressSeconds = 0.25;
constexpr int kClientLeft = 499;

void expect_method(HttpExchange& exchange, std::string_view method) {
  if (exchange.method() == method || (method == "GET" && exchange.method() == "HEAD")) return;
  exchange.add_header("Allow", method);
  throw HttpError(405,
                  fmt::format("{} does not take {}; use {}", quote(exchange.path()), quote(exchange.method()), method));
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
  exchange.respond(error.status(), kJsonType, spell(is_anthropic ? anthropic_error(error) : openai_error(error)));
}

int Routes::route(HttpExchange& exchange) {
  static const std::map<std::string_view, ProtocolMaker> protocols = {{"/v1/chat/completions", make_openai_chat},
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
    return generate(exchange, protocol->second);

  if (path == "/v1/messages/count_tokens") {
    expect_method(exchange, "POST");
    serve_count_tokens(exchange, model_, memory_);
  } else if (path == "/v1/models" || path.starts_with("/v1/models/")) {
    describe_models(exchange);
  } else if (path == "/tokenize" || path == "/detokenize") {
    expect_method(exchange, "POST");
    (path == "/tokenize" ? serve_tokenize : serve_detokenize)(exchange, model_.tokenizer, memory_);
  } else if (path == "/tokenizer_info") {
    expect_method(exchange, "GET");
    exchange.respond(200, kJsonType, spell(describe_tokenizer()));
  } else if (path == "/health") {
    expect_method(exchange, "GET");
    const Metrics::Figures figures = metrics_.figures();
    exchange.respond(200, kJsonType,
                     spell({{"status", "ok"}, {"running", figures.running}, {"waiting", figures.waiting}}));
  } else if (path == "/metrics") {
    expect_method(exchange, "GET");
    metrics_.update([&](Metrics::Figures& figures) { figures.request_memory_bytes = memory_.held_bytes(); });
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
  const Object model = {
      {"id", model_.name},           {"object", "model"},     {"type", "model"},
      {"display_name", model_.name}, {"created", started_},   {"created_at", "1970-01-01T00:00:00Z"},
      {"owned_by", "millrace"},      {"lifecycle", "active"}, {"max_model_len", model_.max_positions}};
  const Object list = {{"object", "list"},
                       {"data", Object::array({model})},
                       {"has_more", false},
                       {"first_id", model_.name},
                       {"last_id", model_.name}};
  exchange.respond(200, kJsonType, spell(exchange.path() == "/v1/models" ? list : model));
}

std::shared_ptr<Job> Routes::submit(HttpExchange& exchange, Protocol& protocol, RequestMemory::Lease& memory) try {
  expect_method(exchange, "POST");
  std::shared_ptr<Job> job;
  read_request(exchange, {model_.context_tokens, model_.tokenizer.longest_token_bytes()}, memory,
               [&](const Field& body) { job = queue_.submit(protocol.read(body)); });
  return job;
} catch (const PromptTooLong& error) {
  if (model_.context_tokens == model_.max_positions) throw prompt_too_long(error.what());
  throw prompt_too_long(fmt::format("the memory holds a context of {} tokens; shorten the prompt or raise the budget",
                                    model_.context_tokens));
}

int Routes::generate(HttpExchange& exchange, ProtocolMaker make_protocol) {
  RequestMemory::Lease memory(memory_, RequestMemory::Use::kRequest);
  const std::unique_ptr<Protocol> protocol = make_protocol(model_);
  const std::shared_ptr<Job> job = submit(exchange, *protocol, memory);
  const std::unique_ptr<Job, Abandon> watch(job.get());
  if (job->api_request().streams) return stream(exchange, *protocol, *job);
  for (Job::Update update; !update.is_over; exchange.check_connection()) {
    update = job->wait(kConnectionCheckSeconds);
    if (update.failure) throw HttpError(*update.failure);
  }
  AnswerWriter out(exchange, AnswerWriter::Form::kJson);
  protocol->whole(*job, out);
  out.flush();
  return 200;
}

int Routes::stream(HttpExchange& exchange, Protocol& protocol, Job& job) const {
  AnswerWriter out(exchange, AnswerWriter::Form::kEvents);
  protocol.begin(job, out);
  out.flush();
  std::optional<PromptProgress> progress;  // Until it is sent.
  for (Stopwatch silence;; exchange.check_connection()) {
    const Job::Update update = job.wait(std::min(kConnectionCheckSeconds, keep_alive_seconds_));
    const uint64_t earlier_bytes = out.written_bytes();
    const auto is_silent = [&] { return out.written_bytes() == earlier_bytes; };
    for (const Delta& delta : update.deltas) protocol.add(job, delta, out);
    if (update.is_over) {
      update.failure ? protocol.fail(*update.failure, out) : protocol.end(job, out);
      out.flush();
      return update.failure ? update.failure->status() : 200;
    }
    if (update.progress) progress = update.progress;
    const bool has_progress = progress && protocol.shows_progress() && silence.seconds() >= kProgressSeconds;
    if (is_silent() && (has_progress || silence.seconds() >= keep_alive_seconds_)) protocol.keep_alive(progress, out);
    if (is_silent()) continue;
    out.flush();
    progress.reset();
    silence = {};
  }
}

}  // namespace millrace
