// The vision tower and its projector, written once for every processor: from pixels to rows of the language model.
#pragma once

#include <functional>

#include "compute/backend.h"
#include "storage/checkpoint/layout.h"

namespace millrace {

// Of patches. Both are even.
struct PatchGrid {
  size_t columns = 0;
  size_t rows = 0;

  size_t patches() const { return columns * rows; }
  size_t tokens() const { return patches() / kPatchesPerToken; }
};

struct TowerWork {
  // All but the keys, the values and the residuals exist for this many patches at a time.
  static constexpr size_t kUsualStripPatches = 4096;

  PatchGrid grid;
  std::span<const uint8_t> pixels;  // RGB, row after row, padded to the grid.
  std::function<void(const TensorSpec& tensor, std::span<std::byte> bytes)> read_weights;
  std::function<void(double share_done)> progress;  // May be empty.
  size_t strip_patches = kUsualStripPatches;        // It changes no bit.
};

// `output` has a row for each token. It holds one block's weights at a time, and nothing afterwards.
void run_tower(const TowerConfig& tower, Backend& backend, const TowerWork& work, Rows output);

// What that takes meanwhile.
uint64_t tower_backend_bytes(const TowerConfig& tower, PatchGrid grid);
uint64_t tower_host_bytes(const TowerConfig& tower);

double tower_operations(const TowerConfig& tower, PatchGrid grid);

}  // namespace millrace
