#pragma once

#include <functional>
#include <vector>

#include "base/thread_pool.h"
#include "compute/packed_bf16.h"
#include "storage/checkpoint/catalogue.h"

namespace millrace {

// The most bytes that a matrix takes in a form, always fewer than in BF16. 0 if its shape keeps it as shipped.
uint64_t most_converted_bytes(MatrixForm form, size_t rows, size_t columns);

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

}  // namespace millrace
