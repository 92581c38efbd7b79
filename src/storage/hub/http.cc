#include "storage/hub/http.h"

#include <curl/curl.h>

#include <utility>

#include "base/stopwatch.h"
#include "base/units.h"
#include "storage/hub/hub_client.h"
#include "storage/hub/repository.h"

namespace millrace {
namespace {

constexpr long kReceiveBufferBytes = 512 * kKiB;
constexpr int kPollMilliseconds = 50;
constexpr size_t kMaxHeaderBytes = 256 * kKiB;
// Reading a short unwanted body costs less than a new connection.
constexpr size_t kMaxDiscardedBytes = 64 * kKiB;

// What libcurl's callbacks share.
struct CurlCall {
  CURL* easy;
  BodyReader* reader;
  const Cancellation& cancellation;
  HttpResponse response;
  size_t header_bytes = 0;
  size_t discarded_bytes = 0;
  bool has_headers = false;
  bool hung_up = false;
  bool heard = false;  // Since the last look.
  std::exception_ptr exception;

  bool take_header(std::string_view line) {
    header_bytes += line.size();
    if (header_bytes > kMaxHeaderBytes) {
      fail("{} sent over {} of headers; check HF_ENDPOINT", response.url.server, format_bytes(kMaxHeaderBytes));
    }
    if (has_headers) return true;
    if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      std::string& value = response.headers[lower_case(line.substr(0, colon))];
      const std::string_view more = trimmed(line.substr(colon + 1));
      if (value != more) value.append(value.empty() ? "" : ", ").append(more);
    } else if (trimmed(line).empty()) {
      curl_easy_getinfo(easy, CURLINFO_RESPONSE_CODE, &response.status);
      has_headers = response.status >= 200;
      if (!has_headers) response.headers.clear();
      if (reader != nullptr && response.succeeded()) reader->begin(response);
    }
    return true;
  }

  bool take_body(std::string_view bytes) {
    if (reader != nullptr && response.succeeded()) return reader->take(std::as_bytes(std::span(bytes)));
    discarded_bytes += bytes.size();
    return discarded_bytes <= kMaxDiscardedBytes;
  }
};

// An exception must not cross libcurl's frames.
template <bool (CurlCall::*kTake)(std::string_view)>
size_t deliver(char* data, size_t /*one*/, size_t size_bytes, void* context) {
  CurlCall& call = *static_cast<CurlCall*>(context);
  call.heard = true;
  try {
    call.cancellation.throw_if_requested();
    if ((call.*kTake)({data, size_bytes})) return size_bytes;
    call.hung_up = true;
  } catch (...) {
    call.exception = std::current_exception();
  }
  return size_bytes + 1;
}

void set_text(CURL* easy, CURLoption option, const std::string& text) {
  if (!text.empty()) curl_easy_setopt(easy, option, text.c_str());
}

void configure(CURL* easy, const HubSettings& settings, const HttpRequest& request) {
  set_text(easy, CURLOPT_URL, request.url.text);
  set_text(easy, CURLOPT_RANGE, request.range);
  curl_easy_setopt(easy, CURLOPT_NOBODY, request.head_only ? 1L : 0L);
  curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
  curl_easy_setopt(easy, CURLOPT_USERAGENT, "millrace");
  // A connection carries one transfer at a time, so HTTP/2 would only add framing and copies.
  curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
  curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, kReceiveBufferBytes);
  curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
  curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
#if LIBCURL_VERSION_NUM >= 0x075700
  // Or a cancelled transfer would wait for its name lookup.
  curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L);
#endif
  if (!request.url.secure) set_text(easy, CURLOPT_PROXY, settings.http_proxy);
  for (const auto option : {CURLOPT_CAINFO, CURLOPT_PROXY_CAINFO}) set_text(easy, option, settings.ca_bundle);
  for (const auto option : {CURLOPT_CAPATH, CURLOPT_PROXY_CAPATH}) set_text(easy, option, settings.ca_folder);
}

using HeaderList = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

HeaderList headers_for(const HubSettings& settings, const HttpRequest& request) {
  HeaderList list(curl_slist_append(nullptr, "Accept-Encoding: identity"), &curl_slist_free_all);
  if (!list) throw std::bad_alloc();
  if (!request.token.empty() && request.url.origin == settings.endpoint.origin) {
    if (!curl_slist_append(list.get(), ("Authorization: Bearer " + request.token).c_str())) throw std::bad_alloc();
  }
  return list;
}

// Runs one transfer. Time that is spent in the reader does not count as a stall.
CURLcode drive(CURLM* multi, CurlCall& call, double stall_seconds) {
  Stopwatch silence;
  while (!call.cancellation.requested()) {
    int count = 0;
    if (curl_multi_perform(multi, &count) != CURLM_OK) return CURLE_FAILED_INIT;
    if (const CURLMsg* done = curl_multi_info_read(multi, &count)) return done->data.result;
    if (std::exchange(call.heard, false)) silence = {};
    if (silence.seconds() > stall_seconds) return CURLE_OPERATION_TIMEDOUT;
    if (curl_multi_poll(multi, nullptr, 0, kPollMilliseconds, nullptr) != CURLM_OK) return CURLE_FAILED_INIT;
  }
  return CURLE_ABORTED_BY_CALLBACK;
}

// libcurl's detailed messages can repeat a URL or a proxy's password, so only its fixed ones are used.
[[noreturn]] void throw_failure(CURLcode code, const CurlCall& call) {
  const std::string& server = call.response.url.server;
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    throw HubUnreachable(fmt::format(
        "cannot verify the certificate of {}; check the clock, or name a readable file of trusted certificates in "
        "CURL_CA_BUNDLE",
        server));
  }
  long proxy_status = 0;
  long sent_bytes = 0;
  curl_easy_getinfo(call.easy, CURLINFO_HTTP_CONNECTCODE, &proxy_status);
  curl_easy_getinfo(call.easy, CURLINFO_REQUEST_SIZE, &sent_bytes);
  const bool proxy_refused = proxy_status >= 300;
  const std::string reason =
      proxy_refused ? fmt::format("the proxy answered {}", proxy_status) : curl_easy_strerror(code);
  // Bytes may have gone to a proxy, or into an old connection that proved dead.
  const bool unconnected = code == CURLE_COULDNT_RESOLVE_HOST || code == CURLE_COULDNT_RESOLVE_PROXY ||
                           code == CURLE_COULDNT_CONNECT || code == CURLE_SSL_CONNECT_ERROR;
  if (proxy_refused || unconnected || sent_bytes == 0) {
    throw RetryableError(RetryableError::Kind::kUnreachable, fmt::format("cannot connect to {} ({})", server, reason));
  }
  throw RetryableError(RetryableError::Kind::kTransient,
                       fmt::format("the connection to {} failed ({})", server, reason));
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<double> HttpResponse::date_seconds(const std::string& name) const {
  const time_t seconds = curl_getdate(header(name).c_str(), nullptr);
  if (seconds < 0) return std::nullopt;
  return static_cast<double>(seconds);
}

// The multi handle keeps the connections, and lets us look for a cancellation while they are silent.
struct HttpClient::Channel {
  std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi{curl_multi_init(), &curl_multi_cleanup};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> easy{curl_easy_init(), &curl_easy_cleanup};
};

HttpClient::HttpClient(HubSettings settings) : settings_(std::move(settings)) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) fail("libcurl cannot start ({}); install it again", curl_easy_strerror(started));
}

HttpClient::~HttpClient() = default;

std::unique_ptr<HttpClient::Channel> HttpClient::take_channel() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) {
    auto channel = std::make_unique<Channel>();
    if (!channel->multi || !channel->easy) fail("libcurl cannot start a transfer; use fewer workers");
    return channel;
  }
  std::unique_ptr<Channel> channel = std::move(idle_.back());
  idle_.pop_back();
  return channel;
}

HttpResponse HttpClient::exchange(const HttpRequest& request, BodyReader* reader, const Cancellation& cancellation) {
  // Whatever happens, the channel goes back with its connections, and without pointers into this frame.
  const auto give_back = [this](Channel* used) {
    curl_multi_remove_handle(used->multi.get(), used->easy.get());
    curl_easy_reset(used->easy.get());
    const std::lock_guard lock(mutex_);
    idle_.emplace_back(used);
  };
  const HeaderList headers = headers_for(settings_, request);
  CurlCall call{.reader = reader, .cancellation = cancellation, .response = {.url = request.url}};
  const std::unique_ptr<Channel, decltype(give_back)> channel(take_channel().release(), give_back);
  CURL* easy = call.easy = channel->easy.get();
  configure(easy, settings_, request);
  curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, &deliver<&CurlCall::take_header>);
  curl_easy_setopt(easy, CURLOPT_HEADERDATA, &call);
  curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, &deliver<&CurlCall::take_body>);
  curl_easy_setopt(easy, CURLOPT_WRITEDATA, &call);
  if (curl_multi_add_handle(channel->multi.get(), easy) != CURLM_OK) throw std::bad_alloc();

  const CURLcode code = drive(channel->multi.get(), call, settings_.stall_seconds);
  if (call.exception) std::rethrow_exception(call.exception);
  cancellation.throw_if_requested();
  if (code != CURLE_OK && !call.hung_up) throw_failure(code, call);
  if (!call.has_headers) throw_failure(CURLE_GOT_NOTHING, call);
  return call.response;
}

}  // namespace millrace
