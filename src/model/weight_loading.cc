#include "model/weight_loading.h"

#include "base/error.h"
#include "model/trunk_layout.h"

namespace millrace {
namespace {

constexpr size_t kUploadsInFlight = 4;

}  // namespace

StagedUploads::~StagedUploads() {
  try {
    retire(0);
  } catch (const std::exception&) {
    // A link that has failed copies nothing more, and its failure has been reported or soon will be.
  }
}

Fence StagedUploads::start(const Landed& source, std::byte* destination, const Fence& after) {
  link_.pin(*source.buffer);
  return uploads_.emplace_back(Upload{source, link_.start_upload(source.bytes, destination, after)}).landed;
}

size_t StagedUploads::retire(size_t most) {
  for (; uploads_.size() > most; uploads_.pop_front()) link_.wait_for(uploads_.front().landed);
  while (!uploads_.empty() && link_.has_passed(uploads_.front().landed)) uploads_.pop_front();
  return uploads_.size();
}

WeightArena::WeightArena(Backend& backend, uint64_t size_bytes)
    : backend_(backend), memory_(size_bytes > 0 ? backend.allocate(size_bytes) : nullptr) {}

std::byte* WeightArena::take(uint64_t size_bytes) {
  if (size_bytes == 0) return nullptr;
  require(memory_ && taken_bytes_ + size_bytes <= memory_->size_bytes(), "the weights fit their arena");
  std::byte* address = memory_->address() + taken_bytes_;
  taken_bytes_ += round_up(size_bytes, kWeightAlignmentBytes);
  return address;
}

const std::byte* WeightArena::add(NamedRange range) {
  addresses_.push_back(take(range.range.size_bytes));
  ranges_.push_back(std::move(range));
  return addresses_.back();
}

uint64_t WeightArena::bytes_to_load() const {
  uint64_t total = 0;
  for (const NamedRange& weight : ranges_) total += weight.range.size_bytes;
  return total;
}

std::unique_ptr<Buffer> WeightArena::load(RangeReader& reader, const LoadedBytes& on_loaded) {
  std::optional<StagedUploads> uploads;
  if (Link* link = backend_.link()) uploads.emplace(*link);
  backend_.finish();  // Zeroing the memory may be an operation.
  reader.read_buffers(ranges_, [&](size_t index, uint64_t offset, const Landed& part) {
    if (uploads) {
      uploads->start(part, addresses_[index] + offset, nullptr);
      uploads->retire(kUploadsInFlight);
    } else {
      backend_.upload(part.bytes, addresses_[index] + offset);
    }
    on_loaded(part.bytes.size());
  });
  if (uploads) uploads->retire(0);
  return std::move(memory_);
}

}  // namespace millrace
