// Checked reads for shards that have no checksum table. Making a table means reading 1.56 TB first, so the checksums
// are learned while the model runs instead.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "storage/formats/weight_map.h"
#include "storage/inventory/published.h"

namespace millrace {

// Takes each extent's checksum when it is first read, holds later reads to it, and keeps it in the state folder. A
// shard with a published digest is compared with that, and nothing of it is kept unless they agree.
class LearnedChecksums final : public ReadWitness {
 public:
  // The inventory must outlive it.
  LearnedChecksums(const Inventory& inventory, const Notice& notice, const ByteProgress& progress);
  LearnedChecksums(const LearnedChecksums&) = delete;
  LearnedChecksums& operator=(const LearnedChecksums&) = delete;
  ~LearnedChecksums() override;

  // Whether the inventory leaves any byte of its shards without a checksum.
  static bool is_needed(const Inventory& inventory);

  std::string see(size_t extent, std::span<const std::byte> bytes) override;
  bool knows(size_t extent) const { return checksums_[extent] != kUnknownChecksum; }

  // For a run. A small model is read at once. A large one's digests are compared while it runs.
  void start();
  // Before anything is made from the shards. Fails if one contradicts its digest.
  void compare_digests(const ByteProgress& progress);
  // Gives `checksums` all that it lacks and that is known here.
  void add_to(Checksums& checksums) const;
  // Takes the shards that were written to as they are now.
  void forget_rewritten();

  // What to tell of a read of this shard that failed, or nothing if its checksums are not from here.
  std::string explain(size_t shard, const std::string& failure) const;

 private:
  // Hashes of a tensor's first and last bytes. A rewritten tensor differs there, while damage seldom hits them.
  struct Edges {
    std::atomic<uint32_t> head = 0;
    std::atomic<uint32_t> tail = 0;
  };

  struct ShardState {
    const File* file = nullptr;  // Null if it needs nothing from here.
    uint64_t stamp = 0;
    bool was_rewritten = false;  // Since its checksums were learned, and yet its tensors' edges are the same.
    bool is_download = false;    // The beginning of one that set-up has not recorded.
    std::optional<PublishedDigest> digest;
    std::atomic<bool> contradicts_digest = false;
  };

  size_t segment_number(const ShardSegment& segment) const { return &segment - grid_.segments().data(); }
  IndexRange segments_of(size_t shard) const;
  std::string contradiction(size_t shard) const;
  bool prove(size_t shard, const std::function<void(uint64_t bytes)>& step);
  void read_all();
  void work_in_background();
  std::vector<size_t> load();
  bool has_other_edges(size_t shard, BulkWorkers& workers) const;
  void forget(size_t shard);
  void save();

  const Inventory& inventory_;
  const ExtentGrid& grid_;
  std::filesystem::path path_;  // Empty if the user has no state folder.
  std::vector<ShardState> shards_;
  std::vector<std::atomic<uint64_t>> checksums_;
  std::vector<Edges> edges_;  // For each segment.
  std::atomic<bool> is_unsaved_ = false;

  Cancellation stopping_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  std::thread background_;
};

// Completes what can be known of the shards' checksums before any is recorded. Fails if a shard contradicts its digest.
void gather_checksums(Inventory& inventory, const Notice& notice, const ByteProgress& progress,
                      bool takes_rewritten = false);

}  // namespace millrace
