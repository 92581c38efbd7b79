// How a pass divides the weights in host memory between the CPU, which multiplies them where they lie, and a GPU, which
// must fetch them over its link. The executor and the predictions of `plan` go by the same rule.
#pragma once

#include <cstddef>

#include "compute/backend.h"
#include "compute/executor/trunk_layout.h"
#include "storage/checkpoint/config.h"
#include "storage/reading/buffer_pool.h"

namespace millrace {

// In a wider pass, the rows pay for any upload.
inline constexpr size_t kMostCpuRows = 64;

// A multiply-add for each weight. The trunk is taken to be packed.
inline constexpr double kOperationsPerTrunkByte = 2 / 1.5;
inline constexpr double kOperationsPerExpertByte = 2 * 32 / 17.0;

// The experts that `rows` consecutive positions need, in units of one position's. They route as rows^spread
// independent ones would.
double distinct_experts(const MoeConfig& moe, size_t rows, double spread);
double distinct_experts(const MoeConfig& moe, double independent_rows);

// Fits the published counts from 2 to 1,533 positions.
inline constexpr double kReleasedRouteSpread = 0.74;

struct HostRates {
  double link_bytes_per_second = 0;
  double memory_bytes_per_second = 0;  // Of the CPU's products with one row of the trunk, and of an expert.
  double expert_bytes_per_second = 0;
  double operations_per_second = 0;

  double cpu_trunk_seconds(double size_bytes, size_t rows) const;
  double cpu_expert_seconds(double size_bytes, size_t rows) const;
};

// Takes about 20 ms at the released size. It multiplies and uploads `buffers` of the pool, each of which holds
// `expert`.
HostRates measure_host_rates(Backend& gpu, Backend& cpu, const BufferPool& pool, size_t buffers, const Matrix& expert);

// What one pass needs that is on no GPU.
struct HostWork {
  size_t rows = 1;
  double exposed_bytes = 0;  // Of the trunk, where the drives wait for the result: attention, mostly.
  double hidden_bytes = 0;   // Of the trunk, where it is multiplied while a layer's experts are read.
  double expert_bytes = 0;
  double expert_rows = 1;   // Of the average expert.
  double read_seconds = 0;  // The least that the drives take.

  void add(const StoredMatrix& matrix, size_t matrix_rows) {
    (matrix.is_hidden ? hidden_bytes : exposed_bytes) += static_cast<double>(matrix_rows * matrix.shape.row_bytes());
  }
};

// The shares of the trunk's two kinds that are uploaded, in eighths. Experts are decided one by one, as they land.
struct UploadShares {
  double exposed = 1;
  double hidden = 1;

  bool operator==(const UploadShares&) const = default;
};

UploadShares choose_upload_shares(const HostWork& work, const HostRates& rates);

}  // namespace millrace
