#pragma once

#include "model/tile_stream.h"
#include "storage/reading/weight_store.h"

namespace millrace {

class WideMatrices;

// A matrix of the trunk whose values may stream.
struct WideMatrix {
  size_t rows = 0;
  size_t columns = 0;
  WideMatrices* owner = nullptr;
  size_t index = 0;

  // Backend::multiply(), with the same bits wherever the values are.
  void multiply(Rows input, Rows output) const;
};

// The values of the wide matrices, kept as a TrunkLayout says.
class WideMatrices {
 public:
  // Sets their scales and patches aside in `fixed`. Nothing can be multiplied before arrange().
  WideMatrices(std::vector<StoredMatrix> stored, WeightArena& fixed, Backend& backend);

  WideMatrix find(const std::string& name);

  bool has_layout(const TrunkLayout& layout) const { return layout_ == layout; }
  // Frees all that it holds, and then loads it anew. If that fails, it has no layout.
  void arrange(const TrunkLayout& layout, WeightStore& store, const LoadedBytes& on_loaded);
  void use_store(WeightStore& store);

  void multiply(size_t index, Rows input, Rows output);
  // The trunk's part of the counters, for the tiles that were used.
  const ReadCounters& counters() const { return counters_; }

 private:
  struct Entry {
    Matrix resident;  // Its first rows, with the scales and patches of all.
    size_t first_tile = 0;
    size_t tile_count = 0;
  };

  void multiply_tile(const Entry& entry, size_t tile, Rows input, Rows output);

  Backend& backend_;
  std::vector<StoredMatrix> stored_;
  std::vector<Entry> entries_;
  std::optional<TrunkLayout> layout_;
  std::unique_ptr<Buffer> resident_values_;
  std::unique_ptr<TileStream> stream_;
  ReadCounters counters_;
};

inline void WideMatrix::multiply(Rows input, Rows output) const { owner->multiply(index, input, output); }

}  // namespace millrace
