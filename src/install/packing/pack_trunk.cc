#include "install/packing/pack_trunk.h"

#include <algorithm>

#include "base/checksum.h"
#include "install/packing/matrix_converter.h"
#include "install/packing/pack_writer.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/locks.h"
#include "storage/inventory/inventory.h"
#include "storage/reading/pack_search.h"

namespace millrace {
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
  // Counts the others.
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
