// The weights and the layers that the drafters' models have in common.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "compute/backend.h"
#include "compute/executor/wide_matrices.h"
#include "model/pass.h"

namespace millrace {

// Fills `bytes` from `offset_bytes` into a BF16 tensor. One that is missing or has another shape is an Error.
using TensorReader = std::function<void(const std::string& name, const std::vector<size_t>& shape,
                                        uint64_t offset_bytes, std::span<std::byte> bytes)>;

// Of the folder's model.safetensors.
TensorReader open_draft_tensors(const std::filesystem::path& folder);

std::vector<float> read_floats(const TensorReader& read, const std::string& name, const std::vector<size_t>& shape,
                               size_t first, size_t count);

// Loads a drafter's weights into a backend, and owns them there.
class DraftWeights {
 public:
  DraftWeights(Backend& backend, TensorReader read, LoadedBytes on_loaded)
      : backend_(backend), read_(std::move(read)), on_loaded_(std::move(on_loaded)) {}

  const TensorReader& reader() const { return read_; }
  // With `order`, each run of that many rows is rearranged: its row i is the stored run's row order[i].
  Matrix matrix(const std::string& name, size_t rows, size_t columns, std::span<const size_t> order = {});
  // Its column i is the stored column order[i].
  Matrix matrix_by_columns(const std::string& name, size_t rows, std::span<const size_t> order);
  // One stored matrix as `parts` of `columns` each, from left to right.
  std::vector<Matrix> column_parts(const std::string& name, size_t rows, size_t columns, size_t parts);
  const float* vector(const std::string& name, size_t width);
  const std::byte* keep(std::span<const std::byte> bytes);
  const float* keep(const std::vector<float>& values);

 private:
  std::byte* allocate(size_t size_bytes);
  // Reads a matrix in bands whose rows are a multiple of `run_rows`.
  void read_bands(const std::string& name, size_t rows, size_t columns, size_t run_rows,
                  const std::function<void(size_t first_row, std::span<const std::byte> band)>& take);

  Backend& backend_;
  TensorReader read_;
  LoadedBytes on_loaded_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
};

// A normalized, SiLU-gated feed-forward branch.
struct SiluBranch {
  const float* norm = nullptr;
  Matrix gate;
  Matrix up;
  Matrix down;

  // `layer` is the names' beginning, such as "layers.0.".
  static SiluBranch load(DraftWeights& weights, const std::string& layer, size_t hidden_width, size_t inner_width);
  void add_to(Backend& backend, Rows residual, float epsilon, Workspace workspace) const;
};

// Qwen pairs a head's two halves, and the backend pairs neighbours. Scores do not care, if queries and keys agree.
std::vector<size_t> paired_order(size_t head_width);

// Qwen3's queries or keys. Each head is normalized, and then rotated.
struct RotatedHeads {
  Matrix projection;
  const float* norm = nullptr;

  // `name` is such as "layers.0.self_attn.q". `order` is as for DraftWeights::matrix(), and pairs each head's values.
  static RotatedHeads load(DraftWeights& weights, const std::string& name, size_t heads, size_t head_width,
                           size_t hidden_width, std::span<const size_t> order);
  Rows apply(Backend& backend, Rows input, Rows turns, float epsilon, Workspace& workspace) const;
};

// Radians a position, for each pair of a head.
std::vector<double> plain_frequencies(double theta, size_t head_width);

// What Backend::rotate() takes for consecutive positions. Pair i turns by frequencies[i] a position.
Rows upload_turns(Backend& backend, std::span<const double> frequencies, size_t first_position, size_t positions,
                  Workspace& workspace);

// With what aligning its parts can cost.
uint64_t draft_workspace_bytes(size_t rows, size_t floats_per_row);

std::vector<float> download_row(Backend& backend, Rows rows, size_t row);
// Throws an Error unless they are finite.
void check_draft_logits(std::span<const float> logits);

}  // namespace millrace
