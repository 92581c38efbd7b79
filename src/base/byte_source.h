#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>

namespace millrace {

struct FilePlace {
  std::filesystem::path path;
  uint64_t offset = 0;
};

// The content of a file that is not on disk in one piece, and may have gaps. Thread-safe.
class ByteSource {
 public:
  virtual ~ByteSource() = default;
  virtual uint64_t size_bytes() const = 0;
  virtual bool holds(uint64_t offset, uint64_t size_bytes) const = 0;
  // Any offset and size will do. A gap or a failure is an Error.
  virtual void read(uint64_t offset, std::span<std::byte> destination) const = 0;
  // The file on disk in which this byte lies, if there is one.
  virtual std::optional<FilePlace> place_of(uint64_t /*offset*/) const { return std::nullopt; }
};

}  // namespace millrace
