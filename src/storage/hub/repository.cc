#include "storage/hub/repository.h"

#include <algorithm>
#include <condition_variable>
#include <ctime>
#include <limits>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/stopwatch.h"
#include "base/units.h"
#include "storage/hub/hub_client.h"
#include "storage/hub/names.h"

namespace millrace {
namespace {

// Where files' bytes are served. The Hub limits the rate of such questions, so each answer is shared by all threads
// and kept until it is about to expire. Thread-safe.
class FileLocations {
 public:
  struct Location {
    Url url;
    uint64_t generation = 0;
  };

  explicit FileLocations(HubClient& client) : client_(client) {}

  // `url` is the file's `resolve` URL. May throw a RetryableError.
  Location find(const Url& url, const std::string& subject, const Cancellation& cancellation);
  // Does nothing if another thread has renewed the location since.
  void forget(const Url& url, const Location& refused);

 private:
  struct Entry {
    Location location;
    double renew_at_seconds = 0;
    bool being_resolved = false;
    std::optional<RetryableError> retryable;  // Of the last attempt, for the threads that waited on it.
  };
  Entry resolve(const Url& url, const std::string& subject, const Cancellation& cancellation);

  HubClient& client_;
  std::mutex mutex_;
  std::condition_variable resolved_;
  std::map<std::string, Entry> entries_;
};

// Gathers one range of a file from as many responses as it takes, and checks that each holds what it should.
class RangeBody : public BodyReader {
 public:
  RangeBody(HubClient& client, const RemoteFile& file, uint64_t offset, uint64_t size_bytes, const ByteSink& sink)
      : client_(client), file_(file), sink_(sink), next_(offset), end_(offset + size_bytes) {}

  uint64_t next_offset() const { return next_; }
  bool complete() const { return next_ == end_; }
  // What is still missing, as "first-last".
  std::string missing_range() const;

  void begin(const HttpResponse& response) override;
  bool take(std::span<const std::byte> bytes) override;

  // For a server that has a file of another size.
  [[noreturn]] void fail_for_size(const HttpResponse& response, const std::string& served_bytes) const;

 private:
  void begin_part(const HttpResponse& response);
  void begin_whole(const HttpResponse& response);

  HubClient& client_;
  const RemoteFile& file_;
  const ByteSink& sink_;
  uint64_t next_;
  const uint64_t end_;
  // Offsets in the file: of the present body's next byte, and of the end of its useful part.
  uint64_t body_next_ = 0;
  uint64_t body_end_ = 0;
  size_t ignored_ranges_ = 0;
};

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

// Every file on the pages that start at `first_page`, checked and sorted by path.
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

constexpr double kForEver = std::numeric_limits<double>::infinity();
constexpr double kExpiryMarginSeconds = 60;
constexpr std::chrono::milliseconds kCancellationInterval(50);

// By the server's clock, since ours may be wrong. Where the time makes no sense, a refusal will tell.
double usable_seconds(const Url& signed_url, const HttpResponse& response) {
  const std::optional<uint64_t> expires = number_after("&" + signed_url.query, "&Expires=");
  if (!expires) return kForEver;
  const double now = response.date_seconds("date").value_or(static_cast<double>(std::time(nullptr)));
  const double lifetime_seconds = static_cast<double>(*expires) - now;
  if (lifetime_seconds <= 0) return kForEver;
  return lifetime_seconds - std::min(kExpiryMarginSeconds, lifetime_seconds / 2);
}

FileLocations::Entry FileLocations::resolve(const Url& url, const std::string& subject,
                                            const Cancellation& cancellation) {
  // A mirror may send us on to the Hub itself.
  const auto stays_on_hub = [&](const HttpResponse& /*redirect*/, const Url& next) {
    return next.origin == client_.endpoint().origin || next.path.find("/resolve/") != std::string::npos;
  };
  // No Range, or the signature would hold for that range alone.
  const HttpResponse response = client_.send({.url = url, .head_only = true}, nullptr, cancellation, stays_on_hub);
  const std::optional<Url> target = redirect_target(response);
  const bool lacks_head = response.status == 405 || response.status == 501;
  if (!target && !response.succeeded() && !lacks_head) client_.fail_for(response, subject);
  const Url& source = target ? *target : response.url;
  return {.location = {source}, .renew_at_seconds = now_seconds() + usable_seconds(source, response)};
}

FileLocations::Location FileLocations::find(const Url& url, const std::string& subject,
                                            const Cancellation& cancellation) {
  std::unique_lock lock(mutex_);
  Entry& entry = entries_[url.text];
  while (entry.being_resolved) {
    cancellation.throw_if_requested();
    resolved_.wait_for(lock, kCancellationInterval);
    if (entry.retryable) throw RetryableError(*entry.retryable);
  }
  if (now_seconds() < entry.renew_at_seconds) return entry.location;

  entry.being_resolved = true;
  entry.retryable.reset();
  const uint64_t generation = entry.location.generation + 1;
  lock.unlock();
  const auto publish = [&](Entry outcome) {
    lock.lock();
    entry = std::move(outcome);
    entry.location.generation = generation;
    resolved_.notify_all();
  };
  try {
    publish(resolve(url, subject, cancellation));
  } catch (const RetryableError& retryable) {
    publish({.retryable = retryable});
    throw;
  } catch (...) {
    publish({});
    throw;
  }
  return entry.location;
}

void FileLocations::forget(const Url& url, const Location& refused) {
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[url.text];
  if (entry.location.generation == refused.generation) entry.renew_at_seconds = 0;
}

// Skipping to an offset can cost gigabytes, and another of a CDN's servers may do better.
constexpr size_t kIgnoredRangeRetries = 2;

std::string RangeBody::missing_range() const { return fmt::format("{}-{}", next_, end_ - 1); }

void RangeBody::begin(const HttpResponse& response) {
  const std::string encoding = lower_case(response.header("content-encoding"));
  if (!encoding.empty() && encoding != "identity") {
    fail("{} compresses {} though asked not to; use another HF_ENDPOINT or proxy", response.url.server,
         quote(file_.path));
  }
  if (response.status == 206) {
    begin_part(response);
  } else if (response.status == 200) {
    begin_whole(response);
  } else {
    throw RetryableError(RetryableError::Kind::kTransient,
                         fmt::format("{} answered {}", response.url.server, response.status));
  }
}

void RangeBody::begin_part(const HttpResponse& response) {
  const std::string range = response.header("content-range");
  const auto first = number_after(range, "bytes "), last = number_after(range, "-"), total = number_after(range, "/");
  if (total && *total != file_.size_bytes) fail_for_size(response, std::to_string(*total));
  const std::optional<uint64_t> length = parse_whole(response.header("content-length"));
  // A server may send less than was asked for, if it says so.
  if (!total || !last || first != next_ || *last < next_ || *last >= end_ || (length && *length != *last + 1 - next_)) {
    throw RetryableError(RetryableError::Kind::kTransient, fmt::format("{} sent the wrong range", response.url.server));
  }
  body_next_ = next_;
  body_end_ = *last + 1;
  ignored_ranges_ = 0;
}

void RangeBody::begin_whole(const HttpResponse& response) {
  const std::optional<uint64_t> length = parse_whole(response.header("content-length"));
  if (length && *length != file_.size_bytes) fail_for_size(response, std::to_string(*length));
  if (next_ > 0) {
    const std::string cause = fmt::format("{} ignores ranges", response.url.server);
    if (ignored_ranges_++ < kIgnoredRangeRetries) throw RetryableError(RetryableError::Kind::kIgnoredRange, cause);
    client_.tell(cause + "; reading from the start of the file, which is slow");
  }
  body_next_ = 0;
  body_end_ = end_;
}

bool RangeBody::take(std::span<const std::byte> bytes) {
  const uint64_t start = body_next_;
  body_next_ += bytes.size();
  const uint64_t useful_end = std::min(body_next_, body_end_);
  if (useful_end > next_) {
    sink_(bytes.subspan(next_ - start, useful_end - next_));
    next_ = useful_end;
  }
  // Hanging up at the very end would lose a connection that can be used again.
  return body_next_ <= body_end_;
}

void RangeBody::fail_for_size(const HttpResponse& response, const std::string& served_bytes) const {
  fail("{} has {} bytes on {}, not the expected {}; check the revision and HF_ENDPOINT", quote(file_.path),
       served_bytes, response.url.server, file_.size_bytes);
}

// Stores differ in how they refuse an expired signature.
bool may_mean_expired(long status) {
  return status == 400 || status == 401 || status == 403 || status == 404 || status == 410;
}

// The parts that need the environment.
struct Access {
  explicit Access(const HubOptions& options) : client(options), locations(client) {}

  HubClient client;
  FileLocations locations;
};

void fetch_missing(Access& access, const Url& url, const std::string& subject, RangeBody& body,
                   const Cancellation& cancellation) {
  const FileLocations::Location location = access.locations.find(url, subject, cancellation);
  const HttpResponse response =
      access.client.send({.url = location.url, .range = body.missing_range()}, &body, cancellation);
  if (body.complete()) return;
  const std::string& server = response.url.server;
  if (response.succeeded())
    throw RetryableError(RetryableError::Kind::kTransient, fmt::format("{} sent too few bytes", server));
  if (response.status == 416) body.fail_for_size(response, "fewer");
  if (!may_mean_expired(response.status) || response.url.text == url.text) access.client.fail_for(response, subject);
  access.locations.forget(url, location);
  throw RetryableError(RetryableError::Kind::kStaleUrl, fmt::format("{} answered {}", server, response.status));
}

}  // namespace

struct Repository::State {
  State(std::string its_name, std::string its_revision, HubOptions its_options)
      : name(std::move(its_name)), options(std::move(its_options)), revision_(std::move(its_revision)) {}

  Access& access() {
    const std::lock_guard lock(mutex_);
    if (!access_) access_.emplace(options);
    return *access_;
  }

  std::string revision() {
    const std::lock_guard lock(mutex_);
    return revision_;
  }

  // If two threads resolve the revision to different commits, the first one wins.
  void pin(const std::string& commit) {
    const std::lock_guard lock(mutex_);
    if (!is_git_id(revision_)) revision_ = commit;
  }

  std::string describe(const std::string& at) const { return fmt::format("{} at {}", name, quote(at)); }

  Url file_url(const std::string& at, const std::string& path) {
    return access().client.url_of(
        fmt::format("/{}/resolve/{}/{}", name, percent_encode(at), percent_encode(path, "/")));
  }

  std::vector<RemoteFile> files_at(const std::string& at, const Cancellation& cancellation) {
    HubClient& client = access().client;
    const Url url = client.url_of(fmt::format("/api/models/{}/tree/{}?recursive=true", name, percent_encode(at)));
    std::vector<RemoteFile> files = list_files(client, url, describe(at), cancellation);
    if (files.empty()) fail("{} has no files; check the name and the revision", describe(at));
    return files;
  }

  // Asks about a file, since mirrors that serve little else of the API serve that.
  std::string commit_of(const std::string& at, const Cancellation& cancellation) {
    HubClient& client = access().client;
    const Url url = file_url(at, files_at(at, cancellation).front().path);
    HttpResponse response;
    const auto lacks_commit = [](const HttpResponse& redirect, const Url& /*target*/) {
      return redirect.header("x-repo-commit").empty();
    };
    with_retries(client, describe(at), cancellation,
                 [&] { response = client.send({.url = url, .head_only = true}, nullptr, cancellation, lacks_commit); });
    std::string commit = response.header("x-repo-commit");
    if (is_git_id(commit)) return commit;
    if (response.status >= 401 && response.status <= 404) client.fail_for(response, describe(at));
    fail("{} does not say which commit {} is; give the revision as a commit id of 40 digits", client.endpoint().server,
         describe(at));
  }

  const std::string name;
  const HubOptions options;

 private:
  std::mutex mutex_;
  std::string revision_;
  std::optional<Access> access_;
};

Repository::Repository(std::string name, std::string revision, HubOptions options) {
  check_repository_name(name);
  check_revision(revision);
  state_ = std::make_unique<State>(std::move(name), std::move(revision), std::move(options));
}

Repository::Repository(Repository&&) noexcept = default;
Repository& Repository::operator=(Repository&&) noexcept = default;
Repository::~Repository() = default;

Listing Repository::list(const Cancellation& cancellation) {
  // A branch can move between two requests, so the files are those listed under the commit.
  if (const std::string named = state_->revision(); !is_git_id(named)) {
    state_->pin(state_->commit_of(named, cancellation));
  }
  const std::string commit = state_->revision();
  return {commit, state_->files_at(commit, cancellation)};
}

void Repository::read(const RemoteFile& file, uint64_t offset, uint64_t size_bytes, const ByteSink& sink,
                      const Cancellation& cancellation) {
  if (!is_safe_path(file.path)) fail("{} is no path within a repository; list the repository again", quote(file.path));
  require(offset <= file.size_bytes && size_bytes <= file.size_bytes - offset, "a range lies within its file");
  if (size_bytes == 0) return;
  Access& access = state_->access();
  const std::string revision = state_->revision();
  const Url url = state_->file_url(revision, file.path);
  const std::string subject = fmt::format("{} of {}", quote(file.path), state_->describe(revision));
  RangeBody body(access.client, file, offset, size_bytes, sink);
  const auto attempt = [&] {
    // A connection can fail after the last byte that was wanted.
    if (!body.complete()) fetch_missing(access, url, subject, body, cancellation);
  };
  with_retries(access.client, subject, cancellation, attempt, [&] { return body.next_offset(); });
}

}  // namespace millrace
