#include "storage/hub/repository.h"

#include <mutex>
#include <optional>

#include "storage/hub/file_locations.h"
#include "storage/hub/hub_client.h"
#include "storage/hub/listing.h"
#include "storage/hub/names.h"
#include "storage/hub/range_body.h"
#include "storage/hub/retries.h"

namespace millrace {
namespace {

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

  // If two threads find different commits, the first holds.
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
