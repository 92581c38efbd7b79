#include "install/packing/pack_trunk.h"

#include <algorithm>
#include <cstring>

#include "base/checksum.h"
#include "base/error.h"
#include "base/units.h"
#include "compute/int8_rows.h"
#include "install/packing/pack_writer.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/locks.h"
#include "storage/inventory/inventory.h"
#include "storage/reading/packed_model.h"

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

}  // namespace

Bf16Packer pack_and_check(const Matrix& bf16, std::span<std::byte> values) {
  Bf16Packer packer;
  packer.add_rows(bf16, values);
  std::vector<std::byte> tables;
  packer.append_tables(tables);
  std::vector<std::byte> unpacked(bf16.rows * bf16.row_bytes());
  const std::byte* patches = tables.data() + (bf16.rows + 1) * sizeof(PackedRow);
  unpack_bf16({WeightFormat::kPackedBf16, bf16.rows, bf16.columns, values.data(), tables.data(), patches}, unpacked);
  if (std::memcmp(unpacked.data(), bf16.values, unpacked.size()) != 0)
    fail("packed weights did not unpack to the original ones; test this machine's memory");
  return packer;
}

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
    packers[band] = pack_and_check(rows, values);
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

namespace {

using Step = std::function<void(uint64_t bytes)>;

Step steps_towards(uint64_t total_bytes, ByteProgress progress) {
  return [total_bytes, progress = std::move(progress), done_bytes = uint64_t{0}](uint64_t bytes) mutable {
    done_bytes += bytes;
    if (progress) progress(std::min(done_bytes, total_bytes), total_bytes);
  };
}

// 0 for a model that is not placed.
uint64_t drives_key_of(std::span<const PackFolder> folders) {
  std::vector<double> rates;
  for (const PackFolder& folder : folders) {
    if (folder.bytes_per_second > 0) rates.push_back(folder.bytes_per_second);
  }
  return rates.empty() ? 0 : checksum_of(std::as_bytes(std::span(rates)));
}

std::string find_damage(const Pack& pack, const Step& step) {
  for (size_t part = 0; part < pack.parts.size(); ++part) {
    for (const Pack::Copy& copy : pack.parts[part]) {
      if (!has_sound_blocks(pack.index, part, *copy.file, step))
        return fmt::format("{} is damaged", quote_path(copy.file->path()));
    }
  }
  return {};
}

class TrunkPacker {
 public:
  TrunkPacker(const PackRequest& request, DiskAccess& disk, const Cancellation& cancellation)
      : request_(request),
        disk_(disk),
        model_(open_stored_model(request.model_root, {{},
                                                      request.notice,
                                                      MatrixForm::kShipped,
                                                      OpenFor::kDerive,
                                                      &cancellation,
                                                      request.progress("checking the shards")})),
        originals_(model_, cancellation, request.notice),
        pool_(request.threads, cancellation),
        drives_key_(drives_key_of(model_.pack_folders)),
        block_bytes_(static_cast<uint32_t>(extent_bytes_for(model_.catalogue))) {
    for (const auto& [name, tensor] : model_.catalogue.trunk)
      packing_.shipped_bytes += name == kEmbeddingTensor ? 0 : tensor.range.size_bytes;
    packing_.stored_bytes = packing_.shipped_bytes;
  }

  TrunkPacking run() {
    model_.inventory->check_drives_are_own();
    const std::vector<PackSlot> slots = slots_without_a_sound_pack();
    if (slots.empty()) return packing_;
    const std::vector<PartTarget> targets = choose_part_targets(model_.pack_folders, slots, block_bytes_, disk_);
    for (const PackFolder& folder : model_.pack_folders) {
      for (const std::filesystem::path& path : paths_of(slots, folder)) {
        if (!is_absent(path)) disk_.remove(path);
      }
      remove_if_empty(folder.path, disk_);
    }
    uint64_t total_bytes = 0;
    for (const PackSlot& slot : slots) {
      for (const TensorSpec& matrix : slot.matrices) total_bytes += matrix.size_bytes();
    }
    const Step step = steps_towards(
        total_bytes,
        request_.progress(request_.form == MatrixForm::kInt8 ? "rounding the trunk" : "packing the trunk"));
    for (const PackSlot& slot : slots) count(write_pack(slot, targets, step));
    packing_.packs_written = slots.size();
    return packing_;
  }

 private:
  // Returns the slots that must be packed, and counts the sound packs in the result.
  std::vector<PackSlot> slots_without_a_sound_pack() {
    const std::vector<PackSlot> slots = pack_slots(model_.config, request_.form);
    std::vector<PackFinding> findings;
    uint64_t total_bytes = 0;
    for (const PackSlot& slot : slots) {
      auto& pack = findings.emplace_back(find_pack(slot, model_.pack_folders, originals_)).pack;
      // Making it anew takes little more than comparing it would, and records the shard's new time.
      if (pack && (pack->must_be_compared || pack->index.drives_key != drives_key_)) pack.reset();
      if (!pack) continue;
      for (const PackIndex::Entry& entry : pack->index.entries) total_bytes += entry.size_bytes;
    }
    const Step step = steps_towards(total_bytes, request_.progress("checking the packs"));
    std::vector<PackSlot> wanted;
    std::vector<std::string> faults;
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      const std::optional<Pack>& pack = findings[slot].pack;
      const std::string fault = pack ? find_damage(*pack, step) : findings[slot].fault;
      if (!fault.empty()) faults.push_back(fault);
      if (pack && fault.empty()) {
        count(pack->index);
      } else {
        wanted.push_back(slots[slot]);
      }
    }
    if (!faults.empty() && request_.notice) request_.notice("to be made again: " + summarize_faults(faults));
    return wanted;
  }

  PackIndex write_pack(const PackSlot& slot, std::span<const PartTarget> targets, const Step& step) {
    PackWriter writer(slot, targets, drives_key_, block_bytes_, disk_);
    for (const TensorSpec& matrix : slot.matrices) {
      PackIndex::Entry entry{matrix.name, matrix.shape[0], matrix.shape[1]};
      // Taken first, so that a change during the read shows later.
      entry.original_stamp = originals_.stamp_of(matrix.name);
      MatrixConverter converter(slot.form, entry.rows, entry.columns, pool_, [&](auto bytes) { writer.append(bytes); });
      entry.original_digest = originals_.read(matrix.name, [&](std::span<const std::byte> bytes) {
        converter.add(bytes);
        step(bytes.size());
      });
      writer.end_matrix(std::move(entry), converter.finish());
    }
    return writer.finish();
  }

  void count(const PackIndex& index) {
    ++packing_.packs;
    packing_.matrices += index.entries.size();
    for (const PackIndex::Entry& entry : index.entries) {
      if (entry.size_bytes == 0) {
        ++packing_.matrices_left_as_shipped;
      } else {
        packing_.stored_bytes -= 2 * entry.rows * entry.columns - entry.size_bytes;
      }
    }
  }

  const PackRequest& request_;
  DiskAccess& disk_;
  StoredModel model_;
  Originals originals_;
  ThreadPool pool_;
  uint64_t drives_key_;
  uint32_t block_bytes_;
  TrunkPacking packing_;
};

}  // namespace

TrunkPacking pack_trunk(const PackRequest& request, DiskAccess& disk, const Cancellation& cancellation) {
  check_model_root(request.model_root);
  const File lock = lock_for_writing(request.model_root);
  return TrunkPacker(request, disk, cancellation).run();
}

uint64_t remove_packs(const PackRequest& request, DiskAccess& disk) {
  check_model_root(request.model_root);
  const File lock = lock_for_writing(request.model_root);
  // Advice on how the model would be read is beside the point here.
  const StoredModel model =
      open_stored_model(request.model_root, {.trunk_matrices = MatrixForm::kShipped, .purpose = OpenFor::kLook});
  model.inventory->check_drives_are_own();
  uint64_t freed_bytes = 0;
  for (const PackFolder& folder : model.pack_folders)
    freed_bytes += remove_pack_files(folder.path, pack_prefix(request.form), disk);
  return freed_bytes;
}

}  // namespace millrace
