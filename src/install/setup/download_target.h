#pragma once

#include "base/file.h"
#include "install/setup/scan.h"

namespace millrace {

// Where one file of a repository is kept. Making one changes nothing on disk, and one thread uses it.
class DownloadTarget {
 public:
  struct Stretch {
    uint64_t end = 0;
    bool is_held = false;
  };

  virtual ~DownloadTarget() = default;

  // How far the bytes from `offset` are all held, or all missing.
  virtual Stretch stretch_at(uint64_t offset) const = 0;
  // Gives the sink held bytes, in order. It stops at any that it finds damaged, which then count as missing.
  virtual void replay(uint64_t offset, uint64_t end, const ByteSink& sink) = 0;
  // No digest will cover what it holds, so zeros that a power cut may have left count as damage.
  virtual void distrust_holes() {}

  // Space that it has taken already for missing bytes.
  virtual uint64_t reserved_bytes() const { return 0; }

  // Missing bytes, in ascending order. What is written outlasts a kill.
  virtual void write(uint64_t offset, std::span<const std::byte> bytes) = 0;
  // The file failed its digest, so from now on nothing counts as held.
  virtual void start_over() = 0;
  // A file of the user's failed its digest. It stays as it is, but no copy of it may outlive it.
  virtual void forget_copy() {}
  // Makes what was written durable, and puts it to use.
  virtual void finish(const Scan& scan) = 0;
  // Whether it has all of a file, but was stopped before finish().
  virtual bool is_unfinished() const = 0;
};

// Gives the sink these bytes of a file, in order.
void replay_file(const File& file, uint64_t offset, uint64_t end, const ByteSink& sink);

}  // namespace millrace
