#include "app/http/http_server.h"

// Boost 1.74 uses std::exchange without this.
#include <utility>
// The other includes.
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <atomic>
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <list>
#include <thread>

#include "base/stopwatch.h"

namespace millrace {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using ErrorCode = boost::system::error_code;
using Tcp = asio::ip::tcp;

constexpr uint32_t kMaxHeadBytes = 64 * kKiB;
constexpr size_t kReadBytes = 16 * kKiB;
// Its thread's stack and its buffers.
constexpr uint64_t kConnectionBytes = 128 * kKiB;
// Even a header of four bytes takes a whole node in the parser's list.
constexpr uint64_t kMemoryBytesPerHeadByte = 24;
// A body that was not wanted is read up to this size, so that the connection can serve the next request.
constexpr uint64_t kMaxSkippedBytes = kMiB;
// A transfer has the idle time, and a second more for each of these.
constexpr double kLeastBytesPerSecond = 16384;
constexpr double kLingerSeconds = 2;
constexpr int kPollMilliseconds = 100;
constexpr int kAcknowledgementMilliseconds = 5;
// Past the limit, this many more connections are told so. Further ones wait to be accepted.
constexpr size_t kRefusedConnections = 16;

struct Shared {
  HttpOptions options;
  HttpHandlers handlers;
  std::atomic<bool> is_stopping = false;
  RequestMemory* memory = nullptr;
};

bool is_ready(int descriptor, short events, int milliseconds) {
  pollfd waited{descriptor, events, 0};
  return ::poll(&waited, 1, milliseconds) > 0;
}

// A laptop that is closed says nothing, and the system would go on sending to it for a quarter of an hour.
void give_up_on_silence(int descriptor, double seconds) {
#ifdef __APPLE__
  const int limit = static_cast<int>(seconds) + 1;
  ::setsockopt(descriptor, IPPROTO_TCP, TCP_RXT_CONNDROPTIME, &limit, sizeof limit);
#else
  const auto limit = static_cast<int>(seconds * 1000);
  ::setsockopt(descriptor, IPPROTO_TCP, TCP_USER_TIMEOUT, &limit, sizeof limit);
#endif
}

int unacknowledged_bytes(int descriptor) {
  int bytes = 0;
#ifdef __APPLE__
  socklen_t size_bytes = sizeof bytes;
  ::getsockopt(descriptor, SOL_SOCKET, SO_NWRITE, &bytes, &size_bytes);
#else
  ::ioctl(descriptor, TIOCOUTQ, &bytes);
#endif
  return bytes;
}

// A socket whose every wait has a deadline.
class Connection {
 public:
  Connection(Tcp::socket socket, Shared& shared) : socket_(std::move(socket)), shared_(shared) {
    ErrorCode ignored;
    socket_.non_blocking(true, ignored);
    socket_.set_option(Tcp::no_delay(true), ignored);
    client_ = socket_.remote_endpoint(ignored).address();
    is_remote_ = client_ != socket_.local_endpoint(ignored).address();
    if (is_remote_) give_up_on_silence(socket_.native_handle(), shared.options.idle_seconds);
  }

  std::string client_address() const { return client_.to_string(); }
  boost::beast::flat_buffer& received() { return received_; }

  void receive(double deadline_seconds) {
    for (ErrorCode error = asio::error::would_block; error;) {
      if (error != asio::error::would_block) throw Disconnected();
      wait_for(POLLIN, deadline_seconds);
      received_.commit(socket_.read_some(received_.prepare(kReadBytes), error));
    }
  }

  void begin_answer() { send_seconds_left_ = shared_.options.idle_seconds; }

  void send(std::string_view bytes) {
    const double deadline_seconds = now_seconds() + send_seconds_left_ + ratio(bytes.size(), kLeastBytesPerSecond);
    while (!bytes.empty()) {
      ErrorCode error;
      bytes.remove_prefix(socket_.write_some(asio::buffer(bytes.data(), bytes.size()), error));
      if (error && error != asio::error::would_block) throw Disconnected();
      if (error) wait_for(POLLOUT, deadline_seconds);
    }
    send_seconds_left_ = deadline_seconds - now_seconds();
  }

  void check() {
    char next = 0;
    ErrorCode error;
    socket_.receive(asio::buffer(&next, 1), Tcp::socket::message_peek, error);
    if (error && error != asio::error::would_block) throw Disconnected();
  }

  // This machine cannot vanish, and its acknowledgement would only be delayed.
  void wait_until_received() {
    const double deadline_seconds = now_seconds() + send_seconds_left_;
    while (is_remote_ && unacknowledged_bytes(socket_.native_handle()) > 0) {
      if (shared_.is_stopping || now_seconds() > deadline_seconds) throw Disconnected();
      pollfd broken{socket_.native_handle(), 0, 0};
      if (::poll(&broken, 1, kAcknowledgementMilliseconds) > 0) throw Disconnected();
    }
  }

  // Closing with bytes unread would reset the connection, and the client might never see its answer. Most send a whole
  // body before they read, also one that was refused at its first bytes.
  [[noreturn]] void linger() {
    ErrorCode ignored;
    socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    const double start_seconds = now_seconds();
    double due_seconds = start_seconds;
    for (uint64_t dropped_bytes = 0;;) {
      dropped_bytes += received_.size();
      received_.clear();
      if (dropped_bytes < shared_.options.max_body_bytes)
        due_seconds = std::min(now_seconds(), start_seconds + ratio(dropped_bytes, kLeastBytesPerSecond));
      receive(due_seconds + kLingerSeconds);
    }
  }

 private:
  void wait_for(short events, double deadline_seconds) {
    do {
      if (shared_.is_stopping || now_seconds() > deadline_seconds) throw Disconnected();
    } while (!is_ready(socket_.native_handle(), events, kPollMilliseconds));
  }

  Tcp::socket socket_;
  Shared& shared_;
  boost::beast::flat_buffer received_;
  asio::ip::address client_;
  bool is_remote_ = false;
  double send_seconds_left_ = 0;  // For all the parts of an answer.
};

class Exchange final : public HttpExchange {
 public:
  Exchange(Connection& connection, Shared& shared)
      : connection_(connection), shared_(shared), memory_(*shared.memory, RequestMemory::Use::kConnection) {
    connection_.begin_answer();
    parser_.header_limit(kMaxHeadBytes);
    // The limit is applied once the path is known, since that says how errors are spelled.
    parser_.body_limit(std::numeric_limits<uint64_t>::max());
  }

  // Returns whether another request may follow.
  bool run(bool is_refused) {
    try {
      const double deadline_seconds = now_seconds() + (is_refused ? kLingerSeconds : shared_.options.idle_seconds);
      read_head(deadline_seconds);
      keeps_alive_ = !is_refused && parser_.get().keep_alive() && parser_.get().version() == 11;
      if (is_refused) throw HttpError(503, "the server has too many connections; try again soon");
      shared_.handlers.serve(*this);
    } catch (const HttpError& error) {
      shared_.handlers.refuse(*this, error);
    }
    if (is_streaming_ && keeps_alive_) connection_.send("0\r\n\r\n");
    return keeps_alive_;
  }

  std::string client_address() const override { return connection_.client_address(); }
  std::string_view method() const override { return view_of(parser_.get().method_string()); }
  std::string_view path() const override {
    const std::string_view target = view_of(parser_.get().target());
    return target.substr(0, target.find('?'));
  }
  std::optional<std::string_view> parameter(std::string_view name) const override {
    std::string_view rest = view_of(parser_.get().target()).substr(path().size());
    for (std::string_view pair; !rest.empty(); rest.remove_prefix(1 + pair.size())) {
      pair = rest.substr(1, rest.find('&', 1) - 1);
      if (pair.starts_with(name) && pair.substr(name.size()).starts_with('=')) return pair.substr(name.size() + 1);
    }
    return std::nullopt;
  }
  std::optional<std::string_view> header(std::string_view name) const override {
    const auto field = parser_.get().find(boost::beast::string_view(name.data(), name.size()));
    return field == parser_.get().end() ? std::nullopt : std::optional(view_of(field->value()));
  }

  std::string read_body_part() override {
    if (parser_.content_length().value_or(0) > shared_.options.max_body_bytes) fail_too_large();
    if (!body_start_seconds_ && header("Expect") && !parser_.is_done())
      connection_.send("HTTP/1.1 100 Continue\r\n\r\n");
    return read_part(shared_.options.max_body_bytes);
  }

  void add_header(std::string_view name, std::string_view value) override {
    require(value.find_first_of("\r\n") == std::string_view::npos, "a header is one line");
    headers_ += fmt::format("{}: {}\r\n", name, value);
  }

  void respond(int status, std::string_view content_type, std::string_view body) override {
    skip_body();
    if (status != 204) add_header("Content-Length", std::to_string(body.size()));
    connection_.send(begin_answer(status, content_type).append(method() == "HEAD" ? std::string_view() : body));
  }

  void send_part(std::string_view content_type, std::string_view part) override {
    std::string bytes;
    if (!std::exchange(is_streaming_, true)) {
      add_header("X-Accel-Buffering", "no");
      if (keeps_alive_) add_header("Transfer-Encoding", "chunked");
      bytes = begin_answer(200, content_type);
    }
    if (!keeps_alive_) bytes += part;
    if (keeps_alive_ && !part.empty()) fmt::format_to(std::back_inserter(bytes), "{:x}\r\n{}\r\n", part.size(), part);
    connection_.send(bytes);
  }

  bool has_begun_answer() const override { return has_begun_answer_; }
  void check_connection() override { connection_.check(); }
  void confirm_delivery() override { connection_.wait_until_received(); }

 private:
  static std::string_view view_of(boost::beast::string_view text) { return {text.data(), text.size()}; }

  [[noreturn]] void fail_too_large() const {
    throw HttpError(413, fmt::format("the request is larger than {} bytes; shorten it or raise --max-request-bytes",
                                     shared_.options.max_body_bytes));
  }

  // Returns the bytes that it parsed.
  size_t parse_more(double deadline_seconds) {
    boost::beast::flat_buffer& received = connection_.received();
    ErrorCode error = http::error::need_more;
    size_t parsed_bytes = 0;
    if (received.size() > 0) {
      error = {};
      parsed_bytes = parser_.put(received.data(), error);
      received.consume(parsed_bytes);
    }
    // A chunk's head has no limit in the parser.
    if (error == http::error::need_more && received.size() <= kMaxHeadBytes) {
      connection_.receive(deadline_seconds);
      return parsed_bytes;
    }
    if (!error) return parsed_bytes;
    keeps_alive_ = false;
    if (error == http::error::need_more || error == http::error::header_limit)
      throw HttpError(431, fmt::format("the headers are larger than {} bytes; shorten them", kMaxHeadBytes));
    throw HttpError(400, fmt::format("the request is not HTTP ({}); check the client", error.message()));
  }

  void read_head(double deadline_seconds) {
    uint64_t head_bytes = 0;
    while (!parser_.is_header_done()) {
      memory_.hold(kConnectionBytes + kMemoryBytesPerHeadByte * (head_bytes + connection_.received().size()));
      head_bytes += parse_more(deadline_seconds);
    }
    memory_.hold(kConnectionBytes + kMemoryBytesPerHeadByte * head_bytes);
  }

  std::string read_part(uint64_t limit_bytes) {
    const double start_seconds = body_start_seconds_.value_or(now_seconds());
    body_start_seconds_ = start_seconds;
    std::string& part = parser_.get().body();
    while (!parser_.is_done() && part.empty())
      parse_more(start_seconds + shared_.options.idle_seconds + ratio(body_bytes_, kLeastBytesPerSecond));
    body_bytes_ += part.size();
    if (body_bytes_ > limit_bytes) fail_too_large();
    return std::exchange(part, {});
  }

  void skip_body() {
    if (!keeps_alive_ || parser_.is_done()) return;
    try {
      const bool is_cheap = !header("Expect") && parser_.content_length().value_or(0) <= kMaxSkippedBytes;
      while (is_cheap && !parser_.is_done()) read_part(kMaxSkippedBytes);
    } catch (const HttpError&) {
      // An answer is already on its way, so no error can be sent.
    }
    keeps_alive_ = keeps_alive_ && parser_.is_done();
  }

  std::string begin_answer(int status, std::string_view content_type) {
    has_begun_answer_ = true;
    if (!content_type.empty()) add_header("Content-Type", content_type);
    add_header("Cache-Control", "no-store");
    add_header("X-Content-Type-Options", "nosniff");
    if (!keeps_alive_) add_header("Connection", "close");
    return fmt::format("HTTP/1.1 {} {}\r\n{}\r\n", status,
                       view_of(http::obsolete_reason(static_cast<http::status>(status))), headers_);
  }

  Connection& connection_;
  Shared& shared_;
  RequestMemory::Lease memory_;
  http::request_parser<http::string_body> parser_;
  std::optional<double> body_start_seconds_;
  uint64_t body_bytes_ = 0;
  std::string headers_;
  bool keeps_alive_ = false;
  bool has_begun_answer_ = false;
  bool is_streaming_ = false;
};

std::string url_of(const Tcp::endpoint& endpoint) {
  const std::string address = endpoint.address().to_string();
  return fmt::format("http://{}:{}", endpoint.address().is_v6() ? "[" + address + "]" : address, endpoint.port());
}

void serve_connection(Tcp::socket socket, Shared& shared, bool is_refused) {
  try {
    Connection connection(std::move(socket), shared);
    for (bool goes_on = true; goes_on;) goes_on = Exchange(connection, shared).run(is_refused);
    connection.linger();
  } catch (const std::exception&) {
    // This client cannot be told anything more, and other clients are not affected.
  }
}

}  // namespace

class HttpServer::Listener {
 public:
  explicit Listener(const HttpOptions& options) : acceptor_(context_) {
    shared_.options = options;
    try {
      const auto found = Tcp::resolver(context_).resolve(options.host, std::to_string(options.port));
      // Clients of "localhost" all try IPv4, and not all IPv6.
      const auto ipv4 =
          std::find_if(found.begin(), found.end(), [](const auto& each) { return each.endpoint().address().is_v4(); });
      const Tcp::endpoint wanted = (ipv4 == found.end() ? found.begin() : ipv4)->endpoint();
      acceptor_.open(wanted.protocol());
      acceptor_.set_option(Tcp::acceptor::reuse_address(true));
      acceptor_.bind(wanted);
      endpoint_ = acceptor_.local_endpoint();
    } catch (const boost::system::system_error& error) {
      fail_to_listen(error.code());
    }
  }

  const Tcp::endpoint& endpoint() const { return endpoint_; }

  void start(HttpHandlers handlers, RequestMemory& memory) {
    shared_.memory = &memory;
    shared_.handlers = std::move(handlers);
    ErrorCode error;
    acceptor_.non_blocking(true, error);
    acceptor_.listen(Tcp::acceptor::max_listen_connections, error);
    if (error) fail_to_listen(error);
    thread_ = std::thread([this] { accept_connections(); });
  }

  void stop() {
    shared_.is_stopping = true;
    if (thread_.joinable()) thread_.join();
  }

 private:
  struct Worker {
    std::thread thread;
    std::atomic<bool> has_ended = false;
  };

  [[noreturn]] void fail_to_listen(const ErrorCode& error) const {
    fail("cannot listen on {} port {}: {}; choose another --host or --port", quote(shared_.options.host),
         shared_.options.port, error.message());
  }

  void accept_connections() {
    std::list<Worker> workers;
    const auto join = [](Worker& worker) {
      if (worker.thread.joinable()) worker.thread.join();
      return true;
    };
    while (!shared_.is_stopping) {
      if (!is_ready(acceptor_.native_handle(), POLLIN, kPollMilliseconds)) continue;
      workers.remove_if([&](Worker& worker) { return worker.has_ended && join(worker); });
      if (workers.size() >= shared_.options.max_connections + kRefusedConnections || !accept(workers))
        std::this_thread::sleep_for(std::chrono::milliseconds(kPollMilliseconds));
    }
    workers.remove_if(join);
  }

  // False if the system is short of descriptors or threads.
  bool accept(std::list<Worker>& workers) {
    ErrorCode error;
    Tcp::socket socket = acceptor_.accept(error);
    if (error) return false;
    const bool is_refused = served_ >= shared_.options.max_connections;
    Worker& worker = workers.emplace_back();
    served_ += is_refused ? 0 : 1;
    const auto end = [this, &worker, is_refused] {
      served_ -= is_refused ? 0 : 1;
      worker.has_ended = true;
    };
    try {
      worker.thread = std::thread([this, end, is_refused, socket = std::move(socket)]() mutable {
        serve_connection(std::move(socket), shared_, is_refused);
        end();
      });
    } catch (const std::system_error&) {
      end();
      return false;
    }
    return true;
  }

  Shared shared_;
  asio::io_context context_;
  Tcp::acceptor acceptor_;
  Tcp::endpoint endpoint_;
  std::atomic<size_t> served_ = 0;
  std::thread thread_;
};

HttpServer::HttpServer(const HttpOptions& options) : listener_(std::make_unique<Listener>(options)) {}
HttpServer::~HttpServer() { stop(); }

bool HttpServer::is_on_loopback() const { return listener_->endpoint().address().is_loopback(); }

std::string HttpServer::url() const { return url_of(listener_->endpoint()); }

std::string HttpServer::local_url() const {
  Tcp::endpoint endpoint = listener_->endpoint();
  const asio::ip::address address = endpoint.address();
  if (address.is_unspecified()) endpoint.address(asio::ip::make_address(address.is_v6() ? "::1" : "127.0.0.1"));
  return url_of(endpoint);
}

void HttpServer::start(HttpHandlers handlers, RequestMemory& memory) { listener_->start(std::move(handlers), memory); }
void HttpServer::stop() { listener_->stop(); }

}  // namespace millrace
