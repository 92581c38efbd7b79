#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/file.h"

// The frame that Millrace's binary files share: a name, a version, little-endian fields, and a checksum of all that.
namespace millrace {

static_assert(std::endian::native == std::endian::little);

struct RecordFormat {
  std::string_view magic;  // 8 bytes.
  uint32_t version = 0;
  std::string_view remedy;  // For a damaged file.
};

// Unlike a file of a later version, one that is damaged may be replaced.
class DamagedRecord : public Error {
 public:
  using Error::Error;
};

class RecordWriter {
 public:
  explicit RecordWriter(const RecordFormat& format);

  void reserve(size_t size_bytes) { bytes_.reserve(size_bytes); }
  template <typename Number>
  void put(std::type_identity_t<Number> value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void put_text(std::string_view text);
  // The file's content.
  std::string seal() &&;

 private:
  std::string bytes_;
};

// Every fault is an Error that names the file.
class RecordReader {
 public:
  RecordReader(const std::filesystem::path& path, const RecordFormat& format);
  // For a record at the start of a longer file.
  RecordReader(const File& file, uint64_t size_bytes, const RecordFormat& format);

  template <typename Number>
  Number take() {
    Number value;
    std::memcpy(&value, take_bytes(sizeof value).data(), sizeof value);
    return value;
  }
  std::string take_text();
  // A count of things that follow, each at least this large.
  size_t take_count(size_t least_bytes_each);
  void check(bool is_sound) const {
    if (!is_sound) fail_damaged();
  }
  void check_end() const { check(position_ == bytes_.size()); }

 private:
  RecordReader(const File& file, const RecordFormat& format) : RecordReader(file, file.size_bytes(), format) {}

  std::string_view take_bytes(size_t count) {
    check(count <= bytes_.size() - position_);
    position_ += count;
    return {bytes_.data() + position_ - count, count};
  }
  [[noreturn]] void fail_damaged() const;

  std::filesystem::path path_;
  RecordFormat format_;
  std::string bytes_;
  size_t position_ = 0;
};

// Where the first field of a record lies.
inline constexpr size_t kRecordHeadBytes = 12;

}  // namespace millrace
