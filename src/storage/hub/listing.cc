#include "storage/hub/listing.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/parsing.h"
#include "base/units.h"
#include "storage/hub/names.h"
#include "storage/hub/retries.h"

namespace millrace {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxPageBytes = 16'000'000;
constexpr size_t kMaxPages = 1000;
constexpr size_t kMaxFiles = 100'000;
// Also keeps the sum of all sizes from overflowing.
constexpr uint64_t kMaxFileBytes = 10'000'000'000'000;

struct Page : BodyReader {
  explicit Page(const std::string& its_subject) : subject(its_subject) {}

  void begin(const HttpResponse& /*response*/) override { text.clear(); }
  bool take(std::span<const std::byte> bytes) override {
    if (text.size() + bytes.size() > kMaxPageBytes) {
      fail("a page of the listing of {} is over {}; check HF_ENDPOINT", subject, format_bytes(kMaxPageBytes));
    }
    text.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return true;
  }

  const std::string& subject;
  std::string text;
};

// Null if there is none.
const Json& member(const Json& object, const char* name) {
  static const Json none;
  const auto found = object.find(name);
  return found == object.end() ? none : *found;
}

std::string text_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

RemoteFile parse_file(const Json& entry, const std::string& path, const std::string& subject) {
  const Json& lfs = member(entry, "lfs");
  const Json& size = member(entry, "size");
  if (!size.is_number_unsigned() || size.get<uint64_t>() > kMaxFileBytes) {
    fail("{} lists {} with no size up to {}; check HF_ENDPOINT", subject, quote(path), format_bytes(kMaxFileBytes));
  }
  // A large file's own `oid` is that of its pointer in git.
  const std::string digest = text_of(member(lfs.is_null() ? entry : lfs, "oid"));
  if (!is_sha256(digest) && !(lfs.is_null() && is_git_id(digest))) {
    fail("{} lists {} with no valid digest; check HF_ENDPOINT, or set HF_TOKEN if the repository is gated", subject,
         quote(path));
  }
  return {path, size.get<uint64_t>(), digest};
}

void add_files(const Page& page, std::vector<RemoteFile>& files) {
  const Json entries = Json::parse(page.text, nullptr, /*allow_exceptions=*/false);
  if (!entries.is_array()) fail("the listing of {} is no JSON array; check HF_ENDPOINT and the proxy", page.subject);
  for (const Json& entry : entries) {
    const std::string path = text_of(member(entry, "path"));
    if (!is_safe_path(path)) {
      fail("{} lists the unsafe path {}; use another repository or HF_ENDPOINT", page.subject, quote_remote(path));
    }
    if (text_of(member(entry, "type")) != "file") continue;
    if (files.size() == kMaxFiles) fail("{} has over {} files; use another repository", page.subject, kMaxFiles);
    files.push_back(parse_file(entry, path, page.subject));
  }
}

// From a header such as: <URL>; rel="prev", <URL>; rel="next"
std::optional<std::string> next_link(std::string_view links) {
  for (size_t open = links.find('<'); open != std::string_view::npos;) {
    const size_t close = links.find('>', open);
    if (close == std::string_view::npos) break;
    const size_t following = links.find('<', close);
    std::string parameters = lower_case(links.substr(close, following - close));
    std::erase_if(parameters, [](char character) { return character == '"' || character == ' '; });
    if (parameters.find(";rel=next") != std::string::npos) return std::string(links.substr(open + 1, close - open - 1));
    open = following;
  }
  return std::nullopt;
}

std::optional<Url> next_page(const HttpResponse& response, const std::string& subject) {
  const std::optional<std::string> link = next_link(response.header("link"));
  if (!link) return std::nullopt;
  std::optional<Url> next = response.url.follow(*link);
  // Mirrors pass on links to the Hub itself, which their users may be unable to reach. The cursor is in the query.
  if (next && next->origin != response.url.origin) next = response.url.follow(response.url.path + "?" + next->query);
  if (!next) fail("the listing of {} has a malformed link to its next page; check HF_ENDPOINT", subject);
  return next;
}

}  // namespace

std::vector<RemoteFile> list_files(HubClient& client, const Url& first_page, const std::string& subject,
                                   const Cancellation& cancellation) {
  std::vector<RemoteFile> files;
  size_t pages = 0;
  for (std::optional<Url> url = first_page; url;) {
    if (++pages > kMaxPages) fail("the listing of {} has over {} pages; check HF_ENDPOINT", subject, kMaxPages);
    const HttpRequest request{.url = *url};
    Page page(subject);
    HttpResponse response;
    with_retries(client, subject, cancellation, [&] { response = client.send(request, &page, cancellation); });
    if (!response.succeeded()) client.fail_for(response, subject);
    add_files(page, files);
    url = next_page(response, subject);
  }
  std::ranges::sort(files, {}, &RemoteFile::path);
  if (const auto twin = std::ranges::adjacent_find(files, {}, &RemoteFile::path); twin != files.end()) {
    fail("{} lists {} twice; check HF_ENDPOINT", subject, quote(twin->path));
  }
  return files;
}

}  // namespace millrace
