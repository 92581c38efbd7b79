#include "base/record.h"

#include "base/checksum.h"
#include "base/error.h"
#include "base/file.h"
#include "base/units.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxRecordBytes = 2 * kGiB;

}  // namespace

RecordWriter::RecordWriter(const RecordFormat& format) : bytes_(format.magic) { put<uint32_t>(format.version); }

void RecordWriter::put_text(std::string_view text) {
  put<uint32_t>(static_cast<uint32_t>(text.size()));
  bytes_ += text;
}

std::string RecordWriter::seal() && {
  put<uint64_t>(checksum_of(bytes_of(bytes_)));
  if (bytes_.size() > kMaxRecordBytes) {
    fail("this model's list of extents would pass the limit of {}; use fewer copies", format_bytes(kMaxRecordBytes));
  }
  return std::move(bytes_);
}

RecordReader::RecordReader(const std::filesystem::path& path, const RecordFormat& format)
    : RecordReader(File::open(path), format) {}

RecordReader::RecordReader(const File& file, uint64_t size_bytes, const RecordFormat& format)
    : path_(file.path()), format_(format) {
  uint64_t checksum = 0;
  check(size_bytes >= kRecordHeadBytes + sizeof checksum && size_bytes <= kMaxRecordBytes);
  bytes_.resize(size_bytes - sizeof checksum);
  file.read_at(0, std::as_writable_bytes(std::span(bytes_)));
  file.read_at(bytes_.size(), std::as_writable_bytes(std::span(&checksum, 1)));

  check(take_bytes(format.magic.size()) == format.magic);
  const auto version = take<uint32_t>();
  if (version > format.version) {
    fail("{} has format version {}, and this Millrace reads only version {}; upgrade Millrace", quote_path(path_),
         version, format.version);
  }
  check(version == format.version && checksum == checksum_of(bytes_of(bytes_)));
}

std::string RecordReader::take_text() { return std::string(take_bytes(take<uint32_t>())); }

size_t RecordReader::take_count(size_t least_bytes_each) {
  const size_t count = take<uint32_t>();
  check(count <= (bytes_.size() - position_) / least_bytes_each);
  return count;
}

void RecordReader::fail_damaged() const {
  throw DamagedRecord(fmt::format("{} is damaged; {}", quote_path(path_), format_.remedy));
}

}  // namespace millrace
