#include "app/cli/server_call.h"

#include <curl/curl.h>

#include "app/terminal/console.h"
#include "base/error.h"
#include "base/units.h"

namespace millrace {
namespace {

constexpr long kConnectSeconds = 10;
constexpr size_t kMaxAnswerLineBytes = 64 * kMiB;

struct LineSplitter {
  // An exception must not cross libcurl's frames.
  static size_t receive(char* data, size_t /*one*/, size_t size_bytes, void* context) {
    LineSplitter& self = *static_cast<LineSplitter*>(context);
    try {
      for (const char character : std::string_view(data, size_bytes)) {
        if (character == '\n') self.take_line(std::exchange(self.line, {}));
        if (character != '\n') self.line += character;
      }
      if (self.line.size() > kMaxAnswerLineBytes) fail("the answer is not that of a Millrace server; check --server");
      return size_bytes;
    } catch (...) {
      self.exception = std::current_exception();
      return size_bytes + 1;
    }
  }

  const std::function<void(std::string_view line)>& take_line;
  std::string line;
  std::exception_ptr exception;
};

int stop_if_interrupted(void* /*context*/, curl_off_t /*to_get*/, curl_off_t /*got*/, curl_off_t /*to_send*/,
                        curl_off_t /*sent*/) {
  return interruption().requested() ? 1 : 0;
}

}  // namespace

void call_server(const ServerCall& call, const std::function<void(std::string_view line)>& take_line) {
  if (call.api_key.find_first_of("\r\n") != std::string_view::npos) fail("the API key has a line break; take it out");
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(), &curl_easy_cleanup);
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      curl_slist_append(nullptr, "Content-Type: application/json"), &curl_slist_free_all);
  const std::string authorization = fmt::format("Authorization: Bearer {}", call.api_key);
  if (!handle || !headers || (!call.api_key.empty() && !curl_slist_append(headers.get(), authorization.c_str())))
    throw std::bad_alloc();

  CURL* easy = handle.get();
  LineSplitter splitter{take_line};
  curl_easy_setopt(easy, CURLOPT_URL, fmt::format("{}{}", call.url, call.path).c_str());
  curl_easy_setopt(easy, CURLOPT_PROXY, "");
  curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
  curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, &LineSplitter::receive);
  curl_easy_setopt(easy, CURLOPT_WRITEDATA, &splitter);
  curl_easy_setopt(easy, CURLOPT_XFERINFOFUNCTION, &stop_if_interrupted);
  curl_easy_setopt(easy, CURLOPT_NOPROGRESS, 0L);
  if (!call.json.empty()) curl_easy_setopt(easy, CURLOPT_POSTFIELDS, call.json.c_str());

  const CURLcode code = curl_easy_perform(easy);
  if (splitter.exception) std::rethrow_exception(splitter.exception);
  interruption().throw_if_requested();
  if (code != CURLE_OK) {
    fail("the connection to the server at {} failed ({}); start it and try again, or drop --server", call.url,
         curl_easy_strerror(code));
  }
  take_line(splitter.line);
}

}  // namespace millrace
