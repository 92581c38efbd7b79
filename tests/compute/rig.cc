#include "rig.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/units.h"

namespace millrace {
namespace {

// A signalling NaN. Arithmetic quiets it, so no result has these bits.
constexpr uint32_t kPoison = 0x7fa5a5a5;
// More than any vector or tile could overshoot by.
constexpr size_t kMarginFloats = 128;

std::span<const std::byte> as_bytes(const std::vector<uint8_t>& bytes) { return std::as_bytes(std::span(bytes)); }

}  // namespace

Rows Stage::poisoned(size_t count, size_t width) {
  // A GPU has other kernels for rows that start at multiples of 16 bytes.
  const size_t alignment = aligns_rows || random_.below(2) == 0 ? 4 : 1;
  const size_t stride = round_up(width + (random_.below(3) == 0 ? 0 : random_.below(20)), alignment);
  const size_t offset = round_up(kMarginFloats + random_.below(16), alignment);
  const std::vector<uint32_t> poison(offset + count * stride + kMarginFloats, kPoison);
  float* data = reinterpret_cast<float*>(place_at_offset(std::as_bytes(std::span(poison)), 0)) + offset;
  buffer_of_rows_[data] = buffers_.back().get();
  return {data, count, width, stride};
}

Rows Stage::rows(const Table& values) {
  const Rows rows = poisoned(values.size(), values.at(0).size());
  for (size_t row = 0; row < rows.count; ++row) backend_.upload(std::as_bytes(std::span(values[row])), rows.row(row));
  return rows;
}

Table Stage::read(Rows rows) {
  const Buffer& buffer = *buffer_of_rows_.at(rows.data);
  std::vector<uint32_t> words(buffer.size_bytes() / sizeof(float));
  backend_.download(buffer.address(), std::as_writable_bytes(std::span(words)));
  const std::span inside = std::span(words).subspan(rows.data - reinterpret_cast<const float*>(buffer.address()));
  size_t unwritten = 0;
  for (size_t row = 0; row < rows.count; ++row) {
    for (uint32_t& word : inside.subspan(row * rows.stride, rows.width)) {
      unwritten += std::exchange(word, kPoison) == kPoison ? 1 : 0;
    }
  }
  EXPECT_EQ(unwritten, 0U) << "outputs were left unwritten";
  EXPECT_EQ(std::count(words.begin(), words.end(), kPoison), std::ssize(words)) << "memory beside the rows was written";
  return download_rows(backend_, rows);
}

float* Stage::floats(const Floats& values) { return reinterpret_cast<float*>(place(std::as_bytes(std::span(values)))); }

std::vector<float*> Stage::pages(const Table& entries) {
  std::vector<float*> pages;
  for (size_t first = 0; first < entries.size(); first += kPagePositions) {
    Floats page;
    for (size_t row = first; row < std::min(entries.size(), first + kPagePositions); ++row) append(page, entries[row]);
    page.resize(kPagePositions * entries[0].size(), kNan);
    pages.push_back(floats(page));
  }
  return pages;
}

Matrix Stage::matrix(const HostMatrix& weights) {
  return {weights.format,
          weights.rows,
          weights.columns,
          place(as_bytes(weights.values)),
          place(as_bytes(weights.scales)),
          place(as_bytes(weights.patches))};
}

Matrix Stage::unaligned_matrix(const HostMatrix& weights, size_t offset_bytes) {
  const size_t table_offset_bytes = weights.format == WeightFormat::kMxfp4 ? offset_bytes : offset_bytes * 4;
  return {weights.format,
          weights.rows,
          weights.columns,
          place_at_offset(as_bytes(weights.values), offset_bytes),
          place_at_offset(as_bytes(weights.scales), table_offset_bytes),
          place_at_offset(as_bytes(weights.patches), table_offset_bytes)};
}

std::byte* Stage::place(std::span<const std::byte> bytes) {
  return addresses_host_memory_ ? place_before_guard(bytes) : place_at_offset(bytes, 0);
}

std::byte* Stage::place_before_guard(std::span<const std::byte> bytes) {
  if (bytes.empty()) return nullptr;
  const auto page_bytes = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  const size_t usable_bytes = round_up(bytes.size(), page_bytes);
  std::byte* guard = guarded_.emplace_back(usable_bytes + page_bytes).data() + usable_bytes;
  require(::mprotect(guard, page_bytes, PROT_NONE) == 0, "a page can be protected");
  return static_cast<std::byte*>(std::memcpy(guard - bytes.size(), bytes.data(), bytes.size()));
}

std::byte* Stage::place_at_offset(std::span<const std::byte> bytes, size_t offset_bytes) {
  if (bytes.empty()) return nullptr;
  std::byte* address = buffers_.emplace_back(backend_.allocate(offset_bytes + bytes.size()))->address() + offset_bytes;
  backend_.upload(bytes, address);
  return address;
}

OperationTest::OperationTest() {
  for (const size_t threads : {1, 2, 5}) backends_.push_back(GetParam().make(threads, Cancellation::never()));
}

Stage OperationTest::new_stage() {
  return {*backends_[stages_++ % backends_.size()], GetParam().addresses_host_memory, layout_random_};
}

void OperationTest::check(const float64::Expected& expected, const Operation& operation) {
  const size_t rows = expected.size();
  Stage by_definition = reference_stage();
  const Table whole = operation(by_definition, 0, rows);
  EXPECT_TRUE(float64::matches(whole, expected));
  const auto compute = [&](size_t first, size_t count) {
    Stage stage = new_stage();
    SCOPED_TRACE(fmt::format("{} rows from row {} of {} on {}", count, first, rows, stage.backend().description()));
    EXPECT_TRUE(same_bits(operation(stage, first, count), slice(whole, first, count)));
  };
  for (size_t turn = 0; turn < backends_.size(); ++turn) compute(0, rows);
  // Four calls, so that the next check starts on other threads.
  for (const size_t most : {size_t{1}, size_t{4}, size_t{12}, rows}) {
    const size_t count = 1 + layout_random_.below(std::min(most, rows));
    compute(layout_random_.below(rows - count + 1), count);
  }
}

}  // namespace millrace
