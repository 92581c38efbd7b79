#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/file.h"

namespace millrace {

// The format's own limit.
inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;
inline constexpr size_t kMaxTensorRank = 8;

struct StoredTensor {
  std::string name;
  std::string dtype;  // "F32", "BF16", "I64", ...
  std::vector<size_t> shape;
  uint64_t offset = 0;  // From the start of the file.
  uint64_t size_bytes = 0;
};

// "[2, 3]".
std::string format_shape(const std::vector<size_t>& shape);

// An open safetensors file with a sound header: names are unique, sizes fit shapes, and the tensors lie inside the
// file without overlapping.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);
  explicit SafetensorsFile(File file);

  const File& file() const { return file_; }
  // In file order.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  // Where the last tensor ends.
  uint64_t end_offset() const { return end_offset_; }

  // A linear search.
  const StoredTensor& tensor(std::string_view name) const;

  // A tensor's bytes as they are stored, in elements of its dtype's size.
  template <typename Element>
  std::vector<Element> read(std::string_view name) const {
    const StoredTensor& stored = tensor(name);
    require(stores_elements_of(stored, sizeof(Element)), "a tensor is read in elements of its own size");
    std::vector<Element> values(stored.size_bytes / sizeof(Element));
    file_.read_at(stored.offset, std::as_writable_bytes(std::span(values)));
    return values;
  }

 private:
  static bool stores_elements_of(const StoredTensor& tensor, size_t size_bytes);

  File file_;
  std::vector<StoredTensor> tensors_;
  uint64_t end_offset_ = 0;
};

// Whether it is a whole safetensors file, by its header and its size.
bool is_sound_shard(const std::filesystem::path& path);

}  // namespace millrace
