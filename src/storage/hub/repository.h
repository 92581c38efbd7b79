// One repository on the Hub at one commit: listing its files, and reading ranges of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/cancellation.h"
#include "base/error.h"
#include "base/progress.h"

namespace millrace {

struct RemoteFile {
  std::string path;
  uint64_t size_bytes = 0;
  std::string digest;  // Lower-case hex: 64 digits are a SHA-256, and 40 a git blob id.
};

struct Listing {
  std::string commit;
  std::vector<RemoteFile> files;  // Sorted by path. No path can leave the folder that it is appended to.
};

struct HubOptions {
  Notice notice;       // Told of retries and of waits for rate limits: from any thread, but one at a time.
  size_t retries = 5;  // In a row, with no byte gained.
};

// No connection could be made, or HF_HUB_OFFLINE is set.
class HubUnreachable : public Error {
 public:
  using Error::Error;
};

// Gets pieces of some kilobytes. It may throw: the exception passes through unchanged, and nothing is retried.
using ByteSink = std::function<void(std::span<const std::byte>)>;

// One revision of a model repository on the Hugging Face Hub, or on the mirror that HF_ENDPOINT names. Thread-safe.
class Repository {
 public:
  // Checks the name and the revision. The environment and the network wait for the first request.
  Repository(std::string name, std::string revision, HubOptions options = {});
  Repository(Repository&&) noexcept;
  Repository& operator=(Repository&&) noexcept;
  ~Repository();

  // Resolves the revision to a commit, which later calls use.
  Listing list(const Cancellation& cancellation);

  // Gives `sink` each byte of the range once and in order, on this thread. Needs no list(), and ignores the digest.
  void read(const RemoteFile& file, uint64_t offset, uint64_t size_bytes, const ByteSink& sink,
            const Cancellation& cancellation);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace millrace
