#include "measure/stand_in.h"

#include <algorithm>
#include <map>
#include <span>
#include <tuple>

#include "base/checksum.h"
#include "base/error.h"
#include "base/system.h"
#include "base/threads.h"
#include "compute/operands.h"
#include "compute/packed_bf16.h"
#include "measure/emulation/emulated_drive.h"
#include "measure/synth/synth.h"
#include "storage/checkpoint/catalogue.h"
#include "storage/formats/extents.h"
#include "storage/formats/pack_file.h"
#include "storage/formats/scale_codec.h"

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

// Writes a trunk tensor to `room`, which would hold it as shipped, and returns the bytes that it takes in `form`. The
// shipped and the packed form have the same values.
uint64_t generate_trunk_tensor(const ModelConfig& config, uint64_t seed, const TensorSpec& tensor, MatrixForm form,
                               std::span<std::byte> room, ThreadPool& pool) {
  if (tensor.shape.size() != 2) {
    generate_whole(config, seed, tensor, room.first(tensor.size_bytes()));
    return tensor.size_bytes();
  }
  const Bands bands(config, seed, tensor);
  return form == MatrixForm::kPacked ? bands.write_packed(room, pool) : bands.write_shipped(room, pool);
}

// Each `number` gives another expert.
void generate_expert(const ModelConfig& config, uint64_t seed, size_t number, std::span<std::byte> expert) {
  for (TensorSpec part : expert_tensors(config.moe)) {
    part.name = expert_tensor_name(0, number, part.name);
    generate_whole(config, seed, part, expert.first(part.size_bytes()));
    expert = expert.subspan(part.size_bytes());
  }
}

// Bytes of the content that any number of weights lead to.
struct Source {
  uint64_t offset = 0;
  uint64_t size_bytes = 0;
  std::vector<uint64_t> checksums;  // One for each extent.
  std::map<uint64_t, Home> packed;  // Copies with packed scales, by their extent's offset within the source.
};

// One shard, in which every weight begins on a page.
class FoldedMap final : public WeightMap {
 public:
  FoldedMap(std::map<uint64_t, size_t> sources_by_offset, std::vector<Source> sources, uint64_t extent_bytes,
            std::shared_ptr<HostMemory> content, size_t pool_experts)
      : sources_by_offset_(std::move(sources_by_offset)),
        sources_(std::move(sources)),
        extent_bytes_(extent_bytes),
        content_(std::move(content)),
        pool_experts_(pool_experts) {}

  const std::vector<DriveInfo>& drives() const override { return drives_; }

  std::vector<Extent> extents_of(const ShardRange& range) const override {
    const auto [weight_offset, index] = *std::prev(sources_by_offset_.upper_bound(range.offset));
    const Source& source = sources_[index];
    const uint64_t first = range.offset - weight_offset;
    require(first + range.size_bytes <= source.size_bytes, "a range lies within one weight");
    std::vector<Extent> extents;
    extents.reserve(range.size_bytes / extent_bytes_ + 2);
    for (uint64_t cut = round_down(first, extent_bytes_); cut < first + range.size_bytes; cut += extent_bytes_) {
      extents.push_back({.shard_offset = weight_offset + cut,
                         .size_bytes = std::min(extent_bytes_, source.size_bytes - cut),
                         .checksum = source.checksums[cut / extent_bytes_],
                         .homes = {{0, file_, source.offset + cut}}});
      if (const auto packed = source.packed.find(cut); packed != source.packed.end())
        extents.back().homes = {{0, file_, packed->second.offset, packed->second.packed_bytes}};
    }
    return extents;
  }

  // Experts only. Tensors of one shape share their bytes, which a cache could then hold.
  std::optional<InPlaceMemory> in_place_memory_of(const ShardRange& range) const override {
    const auto weight = sources_by_offset_.find(range.offset);
    if (weight == sources_by_offset_.end() || weight->second >= pool_experts_) return std::nullopt;
    return InPlaceMemory{content_, sources_[weight->second].offset};
  }

 private:
  std::map<uint64_t, size_t> sources_by_offset_;
  std::vector<Source> sources_;
  uint64_t extent_bytes_;
  std::shared_ptr<HostMemory> content_;
  size_t pool_experts_;
  std::vector<DriveInfo> drives_ = {{"the stand-in's pool", true}};
  // A home without a file counts as missing.
  std::shared_ptr<const File> file_ = std::make_shared<File>(File::create("/dev/null"));
};

MatrixForm form_of(const TensorSpec& tensor, MatrixForm wanted) {
  const bool packs = may_take_form(tensor, wanted) && tensor.shape[1] % kPackedGroupColumns == 0;
  return packs ? wanted : MatrixForm::kShipped;
}

class StandInBuilder {
 public:
  StandInBuilder(const StandInOptions& options, const Cancellation& cancellation, const ByteProgress& progress)
      : options_(options), config_(options.config), progress_(progress), pool_(usable_cores(), cancellation) {}

  StandIn build() {
    lay_out_sources();
    if (options_.packs_scales) lay_out_packed_copies();
    if (content_bytes_ > options_.room_bytes) {
      fail(
          "the stand-in's pool and trunk take {} of memory and {} is left for them; lower --pool or --memory, or use a "
          "larger machine",
          format_bytes(content_bytes_), format_bytes(options_.room_bytes));
    }
    content_ = std::make_shared<HostMemory>(content_bytes_);
    generate_sources();
    Catalogue catalogue = make_catalogue();
    const uint64_t extent_bytes = extent_bytes_for(catalogue);
    compute_checksums(extent_bytes);
    if (options_.packs_scales) pack_copies(extent_bytes);
    auto map = std::make_shared<FoldedMap>(std::move(sources_by_offset_), std::move(sources_), extent_bytes, content_,
                                           pool_experts_);
    return {{config_, std::move(catalogue), std::move(map)}, pool_experts_, content_, options_.packs_scales};
  }

 private:
  struct Tensor {
    TensorSpec spec;
    MatrixForm form;
    size_t source;
  };

  // The pool's experts, then one tensor of each kind.
  void lay_out_sources() {
    const uint64_t expert_bytes = expert_layout(config_.moe).size_bytes;
    const uint64_t all_experts = config_.routed_layers() * config_.moe.experts;
    pool_experts_ = std::min(all_experts, (std::max<uint64_t>(options_.pool_bytes, 1) - 1) / expert_bytes + 1);
    while (sources_.size() < pool_experts_) add_source(expert_bytes);

    std::map<std::tuple<TensorRole, TensorType, std::vector<size_t>, MatrixForm>, size_t> kinds;
    for (size_t group = 0; group <= config_.layers(); ++group) {
      for (const TensorSpec& spec : group < config_.layers() ? layer_tensors(config_, group) : outer_tensors(config_)) {
        const MatrixForm form = form_of(spec, options_.form);
        const auto [kind, is_new] = kinds.try_emplace({spec.role, spec.type, spec.shape, form}, sources_.size());
        tensors_.push_back({spec, form, kind->second});
        if (!is_new) continue;
        add_source(spec.size_bytes());
        originals_.push_back(tensors_.back());
      }
    }
  }

  // Each of an expert's three runs of scales may begin and end within an extent.
  void lay_out_packed_copies() {
    const uint64_t expert_bytes = expert_layout(config_.moe).size_bytes;
    packed_room_bytes_ = round_up(std::min(expert_bytes, expert_bytes / 16 + 6 * kMaxExtentBytes), kPageBytes);
    packed_offset_ = std::exchange(content_bytes_, content_bytes_ + pool_experts_ * packed_room_bytes_);
  }

  void pack_copies(uint64_t extent_bytes) {
    pool_.for_each(pool_experts_, [&](size_t expert, size_t) {
      Source& source = sources_[expert];
      uint64_t offset = packed_offset_ + expert * packed_room_bytes_;
      for (uint64_t cut = 0; cut < source.size_bytes; cut += extent_bytes) {
        const auto extent = bytes_of(source).subspan(cut, std::min(extent_bytes, source.size_bytes - cut));
        const ScaleRun run = scales_within(expert_layout(config_.moe), cut, extent.size());
        if (run.count == 0) continue;
        const std::span<std::byte> copy = content_->bytes().subspan(offset, extent.size());
        std::ranges::copy(extent, copy.begin());
        const uint32_t packed_bytes = pack_scales(copy, run);
        if (packed_bytes > 0) source.packed[cut] = {.offset = offset, .packed_bytes = packed_bytes};
        offset += round_up(packed_bytes, kPageBytes);
      }
    });
  }

  void add_source(uint64_t size_bytes) {
    sources_.push_back({content_bytes_, size_bytes});
    content_bytes_ += round_up(size_bytes, kPageBytes);
  }

  std::span<std::byte> bytes_of(const Source& source) const {
    return content_->bytes().subspan(source.offset, source.size_bytes);
  }

  void generate_sources() {
    pool_.for_each(pool_experts_, [&](size_t expert, size_t worker) {
      if (worker == 0 && progress_) progress_(sources_[expert].offset, content_bytes_);
      generate_expert(config_, options_.seed, expert, bytes_of(sources_[expert]));
    });
    for (const Tensor& tensor : originals_) {
      Source& source = sources_[tensor.source];
      if (progress_) progress_(source.offset, content_bytes_);
      source.size_bytes =
          generate_trunk_tensor(config_, options_.seed, tensor.spec, tensor.form, bytes_of(source), pool_);
    }
  }

  Catalogue make_catalogue() {
    Catalogue catalogue{.shards = {{"stand-in"}}};
    const auto place = [&](size_t source) {
      const ShardRange range{0, catalogue.shards[0].size_bytes, sources_[source].size_bytes};
      catalogue.shards[0].size_bytes += round_up(range.size_bytes, kPageBytes);
      sources_by_offset_.emplace(range.offset, source);
      return range;
    };
    for (const Tensor& tensor : tensors_)
      catalogue.trunk[tensor.spec.name] = {tensor.spec.type, tensor.spec.shape, place(tensor.source), tensor.form};
    catalogue.experts.resize(config_.layers());
    size_t experts = 0;
    for (auto& layer : std::span(catalogue.experts).subspan(config_.dense_layers)) {
      while (layer.size() < config_.moe.experts) layer.push_back(place(experts++ % pool_experts_));
    }
    catalogue.tensor_count = tensors_.size() + experts * kTensorsPerExpert;
    return catalogue;
  }

  // From the last source, since the largest lie there.
  void compute_checksums(uint64_t extent_bytes) {
    pool_.for_each(sources_.size(), [&](size_t task, size_t) {
      Source& source = sources_[sources_.size() - 1 - task];
      for (uint64_t cut = 0; cut < source.size_bytes; cut += extent_bytes) {
        source.checksums.push_back(
            checksum_of(bytes_of(source).subspan(cut, std::min(extent_bytes, source.size_bytes - cut))));
      }
    });
  }

  const StandInOptions& options_;
  const ModelConfig& config_;
  const ByteProgress& progress_;
  ThreadPool pool_;

  size_t pool_experts_ = 0;
  std::vector<Source> sources_;
  std::vector<Tensor> tensors_;
  std::vector<Tensor> originals_;  // The first of each kind.
  uint64_t content_bytes_ = 0;
  uint64_t packed_offset_ = 0;
  uint64_t packed_room_bytes_ = 0;  // For each expert.
  std::shared_ptr<HostMemory> content_;
  std::map<uint64_t, size_t> sources_by_offset_;  // Of each weight in the shard.
};

}  // namespace

std::vector<std::unique_ptr<Drive>> StandIn::make_drives(const WeightMap& map) const {
  return make_memory_drives(content, map.drives().size());
}

StandIn make_stand_in(const StandInOptions& options, const Cancellation& cancellation, const ByteProgress& progress) {
  require(options.form != MatrixForm::kInt8, "a stand-in is exact");
  return StandInBuilder(options, cancellation, progress).build();
}

}  // namespace millrace
