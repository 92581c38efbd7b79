#include "install/packing/matrix_converter.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/units.h"
#include "compute/int8_rows.h"

namespace millrace {
namespace {

// Each patch interrupts a product's loop, so many of them cost more time than the smaller size saves.
constexpr size_t kWeightsPerPatch = 128;
// A band stays in a core's cache from packing to comparing.
constexpr size_t kBandBytes = 128 * kKiB;
constexpr size_t kBandsPerBatch = 128;

Matrix shape_in(MatrixForm form, size_t rows, size_t columns) {
  return {form == MatrixForm::kInt8 ? WeightFormat::kInt8 : WeightFormat::kPackedBf16, rows, columns};
}

size_t most_patches(const Matrix& shape) {
  return std::min<size_t>(shape.rows * shape.columns / kWeightsPerPatch, PackedRow::kMaxPatches);
}

void check_round_trip(const Matrix& bf16, const std::byte* values, const Bf16Packer& packer) {
  std::vector<std::byte> tables;
  packer.append_tables(tables);
  std::vector<std::byte> unpacked(bf16.rows * bf16.row_bytes());
  const std::byte* patches = tables.data() + (bf16.rows + 1) * sizeof(PackedRow);
  unpack_bf16({WeightFormat::kPackedBf16, bf16.rows, bf16.columns, values, tables.data(), patches}, unpacked);
  if (std::memcmp(unpacked.data(), bf16.values, unpacked.size()) != 0)
    fail("packed weights did not unpack to the original ones; test this machine's memory");
}

}  // namespace

uint64_t most_converted_bytes(MatrixForm form, size_t rows, size_t columns) {
  const Matrix shape = shape_in(form, rows, columns);
  const bool packs = form == MatrixForm::kPacked;
  if (packs && columns % kPackedGroupColumns != 0) return 0;
  const uint64_t size_bytes = shape.patches_offset() + (packs ? most_patches(shape) * sizeof(PackedPatch) : 0);
  return size_bytes < 2 * rows * columns ? size_bytes : 0;
}

MatrixConverter::MatrixConverter(MatrixForm form, size_t rows, size_t columns, ThreadPool& pool, Sink sink)
    : shape_(shape_in(form, rows, columns)),
      pool_(pool),
      sink_(std::move(sink)),
      band_rows_(divide_up(kBandBytes, std::max<size_t>(2 * columns, 1))),
      is_given_up_(most_converted_bytes(form, rows, columns) == 0) {}

void MatrixConverter::add(std::span<const std::byte> bf16) {
  const size_t batch_bytes = kBandsPerBatch * band_rows_ * 2 * shape_.columns;
  while (!bf16.empty() && !is_given_up_) {
    const auto taken = bf16.first(std::min(bf16.size(), batch_bytes - waiting_.size()));
    waiting_.insert(waiting_.end(), taken.begin(), taken.end());
    bf16 = bf16.subspan(taken.size());
    if (waiting_.size() == batch_bytes) convert_batch();
  }
}

bool MatrixConverter::finish() {
  if (!waiting_.empty()) convert_batch();
  if (is_given_up_) return false;
  std::vector<std::byte> tables(shape_.scales_offset() - shape_.rows * shape_.row_bytes());
  if (shape_.format == WeightFormat::kPackedBf16) packer_.append_tables(tables);
  sink_(tables);
  sink_(std::as_bytes(std::span(scales_)));
  return true;
}

void MatrixConverter::convert_batch() {
  const Matrix batch{WeightFormat::kBf16, waiting_.size() / (2 * shape_.columns), shape_.columns, waiting_.data()};
  values_.resize(batch.rows * shape_.row_bytes());
  if (shape_.format == WeightFormat::kInt8) {
    round(batch);
  } else {
    pack(batch);
  }
  if (!is_given_up_) sink_(values_);
  waiting_.clear();
}

void MatrixConverter::pack(const Matrix& batch) {
  std::vector<Bf16Packer> packers(divide_up(batch.rows, band_rows_));
  for_each_band(batch, [&](size_t band, size_t first_row, const Matrix& rows) {
    const std::span values(&values_[first_row * shape_.row_bytes()], rows.rows * shape_.row_bytes());
    packers[band].add_rows(rows, values);
    check_round_trip(rows, values.data(), packers[band]);
  });
  for (const Bf16Packer& packer : packers) packer_.add_rows_of(packer);
  is_given_up_ = packer_.patch_count() > most_patches(shape_);
}

void MatrixConverter::round(const Matrix& batch) {
  const size_t earlier_rows = scales_.size();
  scales_.resize(earlier_rows + batch.rows);
  for_each_band(batch, [&](size_t, size_t first_row, const Matrix& rows) {
    round_to_int8(rows, {&values_[first_row * rows.columns], rows.rows * rows.columns},
                  {&scales_[earlier_rows + first_row], rows.rows});
  });
}

void MatrixConverter::for_each_band(const Matrix& batch,
                                    const std::function<void(size_t, size_t, const Matrix&)>& task) {
  pool_.for_each(divide_up(batch.rows, band_rows_), [&](size_t band, size_t) {
    const size_t first_row = band * band_rows_;
    task(band, first_row, batch.row_range(first_row, std::min(band_rows_, batch.rows - first_row)));
  });
}

}  // namespace millrace
