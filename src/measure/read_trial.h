#pragma once

#include <memory>
#include <span>

#include "base/cancellation.h"
#include "storage/drives/drive.h"

namespace millrace {

struct ReadPattern {
  size_t read_bytes = 0;
  size_t queue_depth = 0;

  bool operator==(const ReadPattern&) const = default;
};

// Reads at random places in the files, each of which must hold a whole read, and throws the data away.
double measure_read_bytes_per_second(Drive& drive, std::span<const std::shared_ptr<const File>> files,
                                     ReadPattern pattern, double seconds,
                                     const Cancellation& cancellation = Cancellation::never());

}  // namespace millrace
