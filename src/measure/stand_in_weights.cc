#include "measure/stand_in_weights.h"

#include <algorithm>

#include "base/error.h"
#include "compute/packed_bf16.h"
#include "measure/synth/synth_weights.h"

namespace millrace {
namespace {

// A matrix is made in bands of whole rows, so that all cores share even the head, and no BF16 copy of it is held.
class Bands {
 public:
  Bands(const ModelConfig& config, uint64_t seed, const TensorSpec& tensor)
      : config_(config),
        seed_(seed),
        tensor_(tensor),
        whole_{WeightFormat::kBf16, tensor.shape[0], tensor.shape[1]},
        band_rows_(std::max<size_t>(kSynthPieceBytes / whole_.row_bytes(), 1)) {}

  uint64_t write_shipped(std::span<std::byte> room, ThreadPool& pool) const {
    pool.for_each(count(), [&](size_t band, size_t) { generate(band, &room[first_row(band) * whole_.row_bytes()]); });
    return tensor_.size_bytes();
  }

  uint64_t write_packed(std::span<std::byte> room, ThreadPool& pool) const {
    const Matrix shape{WeightFormat::kPackedBf16, whole_.rows, whole_.columns};
    std::vector<Bf16Packer> packers(count());
    std::vector<std::vector<std::byte>> scratch(pool.size(), std::vector<std::byte>(band_rows_ * whole_.row_bytes()));
    pool.for_each(count(), [&](size_t band, size_t worker) {
      packers[band].add_rows(generate(band, scratch[worker].data()),
                             room.subspan(first_row(band) * shape.row_bytes(), rows_of(band) * shape.row_bytes()));
    });
    Bf16Packer all_rows;
    for (const Bf16Packer& packer : packers) all_rows.add_rows_of(packer);
    std::vector<std::byte> tables;
    all_rows.append_tables(tables);
    require(shape.scales_offset() + tables.size() <= room.size(), "random weights shrink when packed");
    std::copy(tables.begin(), tables.end(), &room[shape.scales_offset()]);
    return shape.scales_offset() + tables.size();
  }

 private:
  size_t count() const { return divide_up(whole_.rows, band_rows_); }
  size_t first_row(size_t band) const { return band * band_rows_; }
  size_t rows_of(size_t band) const { return std::min(band_rows_, whole_.rows - first_row(band)); }

  Matrix generate(size_t band, std::byte* bytes) const {
    generate_weights(config_, seed_, tensor_, band * kSynthPieceBytes, {bytes, rows_of(band) * whole_.row_bytes()});
    return {whole_.format, rows_of(band), whole_.columns, bytes};
  }

  const ModelConfig& config_;
  uint64_t seed_;
  const TensorSpec& tensor_;
  Matrix whole_;
  size_t band_rows_;
};

void generate_whole(const ModelConfig& config, uint64_t seed, const TensorSpec& tensor, std::span<std::byte> bytes) {
  for (uint64_t offset = 0; offset < bytes.size(); offset += kSynthPieceBytes) {
    generate_weights(config, seed, tensor, offset,
                     bytes.subspan(offset, std::min(kSynthPieceBytes, bytes.size() - offset)));
  }
}

}  // namespace

uint64_t generate_trunk_tensor(const ModelConfig& config, uint64_t seed, const TensorSpec& tensor, MatrixForm form,
                               std::span<std::byte> room, ThreadPool& pool) {
  if (tensor.shape.size() != 2) {
    generate_whole(config, seed, tensor, room.first(tensor.size_bytes()));
    return tensor.size_bytes();
  }
  const Bands bands(config, seed, tensor);
  return form == MatrixForm::kPacked ? bands.write_packed(room, pool) : bands.write_shipped(room, pool);
}

void generate_expert(const ModelConfig& config, uint64_t seed, size_t number, std::span<std::byte> expert) {
  for (TensorSpec part : expert_tensors(config.moe)) {
    part.name = expert_tensor_name(0, number, part.name);
    generate_whole(config, seed, part, expert.first(part.size_bytes()));
    expert = expert.subspan(part.size_bytes());
  }
}

}  // namespace millrace
