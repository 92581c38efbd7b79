#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "app/http/request_memory.h"
#include "base/error.h"
#include "base/units.h"

namespace millrace {

inline constexpr std::string_view kJsonType = "application/json";
inline constexpr std::string_view kEventsType = "text/event-stream; charset=utf-8";

// An Error with its HTTP status. Any other Error while a request is read is a 400.
class HttpError : public Error {
 public:
  HttpError(int status, const std::string& message, const char* code = nullptr)
      : Error(message), status_(status), code_(code) {}

  int status() const { return status_; }
  // The error's code for programs, as OpenAI spells it. May be null.
  const char* code() const { return code_; }

 private:
  int status_;
  const char* code_;
};

// The client has gone, or has kept the server waiting too long.
class Disconnected : public std::exception {};

// Where an answer goes.
class AnswerSink {
 public:
  virtual ~AnswerSink() = default;

  virtual void respond(int status, std::string_view content_type, std::string_view body) = 0;
  // The first call begins an answer of unknown length, which ends when the handler returns.
  virtual void send_part(std::string_view content_type, std::string_view bytes) = 0;
  virtual bool has_begun_answer() const = 0;
};

// One request, of which only the head has been read, and its answer.
class HttpExchange : public AnswerSink {
 public:
  virtual std::string client_address() const = 0;
  virtual std::string_view method() const = 0;
  // Without the query.
  virtual std::string_view path() const = 0;
  // A parameter of the query, as it is written.
  virtual std::optional<std::string_view> parameter(std::string_view name) const = 0;
  virtual std::optional<std::string_view> header(std::string_view name) const = 0;
  // The next few kilobytes. Empty at the end.
  virtual std::string read_body_part() = 0;

  // For the answer, before it begins.
  virtual void add_header(std::string_view name, std::string_view value) = 0;
  // Throws Disconnected if the client has left.
  virtual void check_connection() = 0;
  // Throws Disconnected unless the client's machine has received all that was sent.
  virtual void confirm_delivery() = 0;
};

struct HttpOptions {
  std::string host = "127.0.0.1";
  uint16_t port = 8000;  // 0 is any that is free.
  uint64_t max_body_bytes = 128 * kMiB;
  size_t max_connections = 256;
  double idle_seconds = 60;
};

struct HttpHandlers {
  // Both run on the connection's own thread.
  std::function<void(HttpExchange&)> serve;
  // For a request that is no HTTP, or one connection too many.
  std::function<void(HttpExchange&, const HttpError&)> refuse;
};

// HTTP/1.1 with a thread for each connection, so that a slow client or a large body delays no other.
class HttpServer {
 public:
  // Binds the address, which is an Error if it is taken. Clients are refused until start().
  explicit HttpServer(const HttpOptions& options);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  bool is_on_loopback() const;
  std::string url() const;
  // The same for a client on this machine, which cannot connect to "any address".
  std::string local_url() const;

  // `memory` pays for the connections, and must last until stop().
  void start(HttpHandlers handlers, RequestMemory& memory);
  // Gives answers that are under way a moment to end, and waits for every thread.
  void stop();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace millrace
