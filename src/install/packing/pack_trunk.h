// The commands that make and delete packs of the trunk. They never change the shipped weights, so after a kill or a
// failure the model still runs, and the same call goes on from the last whole pack.
#pragma once

#include <functional>
#include <vector>

#include "base/cancellation.h"
#include "base/system.h"
#include "base/threads.h"
#include "compute/packed_bf16.h"
#include "install/placement/place.h"
#include "storage/checkpoint/catalogue.h"

namespace millrace {

// The most bytes that a matrix takes in a form, always fewer than in BF16. 0 if its shape keeps it as shipped.
uint64_t most_converted_bytes(MatrixForm form, size_t rows, size_t columns);

// Packs the rows into `values`, and fails unless they unpack to the same bytes.
Bf16Packer pack_and_check(const Matrix& bf16, std::span<std::byte> values);

// Turns a BF16 matrix that arrives in parts of any size into the bytes for Matrix::over(), with little memory. All that
// it packs it also unpacks, and compares with the original.
class MatrixConverter {
 public:
  using Sink = std::function<void(std::span<const std::byte>)>;

  MatrixConverter(MatrixForm form, size_t rows, size_t columns, ThreadPool& pool, Sink sink);

  void add(std::span<const std::byte> bf16);
  // Returns false if the matrix should stay as shipped. What the sink has got is then void.
  bool finish();

 private:
  void convert_batch();
  void pack(const Matrix& batch);
  void round(const Matrix& batch);
  // Calls task(band, its first row, its rows) on all threads.
  void for_each_band(const Matrix& batch, const std::function<void(size_t, size_t, const Matrix&)>& task);

  Matrix shape_;  // Of the result.
  ThreadPool& pool_;
  Sink sink_;
  size_t band_rows_;
  bool is_given_up_;
  std::vector<std::byte> waiting_;
  std::vector<std::byte> values_;
  Bf16Packer packer_;
  std::vector<float> scales_;
};

struct PackRequest {
  std::filesystem::path model_root;
  MatrixForm form = MatrixForm::kPacked;
  StageProgress progress = no_progress;
  Notice notice;
  size_t threads = usable_cores();
};

struct TrunkPacking {
  size_t packs = 0;
  size_t packs_written = 0;  // The others were sound already.
  size_t matrices = 0;
  size_t matrices_left_as_shipped = 0;  // For their shape or their values.
  // Of all the trunk but the embedding table.
  uint64_t shipped_bytes = 0;
  uint64_t stored_bytes = 0;
};

// Reads every pack of the form, and makes those that are missing, stale, damaged or not spread over the model's drives.
TrunkPacking pack_trunk(const PackRequest& request, DiskAccess& disk,
                        const Cancellation& cancellation = Cancellation::never());

// Returns the bytes freed. Fails, and deletes nothing, if the model does not open without its packs.
uint64_t remove_packs(const PackRequest& request, DiskAccess& disk);

}  // namespace millrace
