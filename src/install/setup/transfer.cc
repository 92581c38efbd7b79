#include "install/setup/transfer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/checksum.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/checkpoint/origin.h"
#include "storage/formats/checksum_table.h"
#include "storage/formats/weight_map.h"

namespace millrace {

void ExtentGatherer::add(uint64_t offset, std::span<const std::byte> bytes, const Take& take) {
  buffer_.reserve(kMaxExtentBytes);
  while (!bytes.empty()) {
    const size_t extent = grid_.extents_of({shard_, offset, 1}).first;
    const ShardRange range = grid_.range_of(extent);
    const uint64_t left_bytes = range.offset + range.size_bytes - offset;
    const size_t count = std::min<uint64_t>(bytes.size(), left_bytes);
    std::copy_n(bytes.data(), count, buffer_.data() + (offset - round_down(range.offset, kPageBytes)));
    if (count == left_bytes) take(extent, range, buffer_);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

Scan::Scan(const RemoteFile& file, bool is_whole, const ExtentGrid* grid, uint32_t shard, std::string_view hub_header)
    : undigested_bytes_(hub_header.size()) {
  if (is_whole) digester_.emplace(file).update(bytes_of(hub_header));
  if (grid != nullptr) gatherer_.emplace(*grid, shard);
}

void Scan::add(std::span<const std::byte> bytes) {
  const size_t skipped = std::min<uint64_t>(undigested_bytes_, bytes.size());
  undigested_bytes_ -= skipped;
  if (digester_) digester_->update(bytes.subspan(skipped));
  if (gatherer_) {
    keep_header(bytes);
    gatherer_->add(offset_, bytes, [this](size_t, const ShardRange& range, const HostMemory& buffer) {
      extent_checksums_.push_back(checksum_of(buffer.bytes().subspan(range.offset % kPageBytes, range.size_bytes)));
    });
  }
  offset_ += bytes.size();
}

void Scan::keep_header(std::span<const std::byte> bytes) {
  const auto fill_to = [&](uint64_t size_bytes) {
    const size_t count = std::min<uint64_t>(bytes.size(), size_bytes - std::min<uint64_t>(size_bytes, header_.size()));
    header_.insert(header_.end(), bytes.data(), bytes.data() + count);
    bytes = bytes.subspan(count);
  };
  uint64_t json_bytes = 0;
  fill_to(sizeof json_bytes);
  if (bytes.empty()) return;
  std::memcpy(&json_bytes, header_.data(), sizeof json_bytes);
  fill_to(sizeof json_bytes + std::min(json_bytes, kMaxHeaderBytes));
}

uint64_t Scan::header_checksum() const { return checksum_of(header_); }

namespace {

constexpr size_t kMostTries = 3;

void check_same_tensors(const RemoteFile& shard, const std::string& hub_header, std::string_view remade_header) {
  const SafetensorsFile hub(header_alone(shard, hub_header));
  const SafetensorsFile remade(header_alone(shard, std::string(remade_header)));
  const auto is_same = [](const StoredTensor& a, const StoredTensor& b) {
    return a.name == b.name && a.offset == b.offset;
  };
  if (!std::ranges::equal(hub.tensors(), remade.tensors(), is_same)) {
    fail("the Deltafin inventory lists other tensors than the Hub's {}; check --repo and --revision",
         quote(shard.path));
  }
}

}  // namespace

LocalBytes local_bytes_in_memory(std::string first_bytes) {
  const uint64_t size_bytes = first_bytes.size();
  return {0, size_bytes, [bytes = std::move(first_bytes)](uint64_t offset, uint64_t end, const ByteSink& sink) {
            sink(bytes_of(bytes).subspan(offset, end - offset));
            return true;
          }};
}

LocalBytes local_bytes_in_file(std::shared_ptr<const File> file, uint64_t offset, uint64_t end) {
  return {offset, end, [file = std::move(file)](uint64_t from, uint64_t to, const ByteSink& sink) {
            replay_file(*file, from, to, sink);
            return true;
          }};
}

std::string fetch_header(Repository& repository, const RemoteFile& shard, const Cancellation& cancellation) {
  std::string header;
  const ByteSink keep = [&](std::span<const std::byte> bytes) {
    header.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  uint64_t json_bytes = 0;
  if (shard.size_bytes >= sizeof json_bytes) {
    repository.read(shard, 0, sizeof json_bytes, keep, cancellation);
    std::memcpy(&json_bytes, header.data(), sizeof json_bytes);
  }
  // What parses the header will say what is wrong with any other length.
  if (json_bytes > 0 && json_bytes <= std::min(kMaxHeaderBytes, shard.size_bytes - sizeof json_bytes)) {
    repository.read(shard, sizeof json_bytes, json_bytes, keep, cancellation);
  }
  return header;
}

File header_alone(const RemoteFile& shard, std::string header) {
  return File::over(shard.path, std::make_shared<LooseShard>(shard.path, shard.size_bytes, std::move(header),
                                                             std::vector<LooseShard::Piece>()));
}

Transfer::Step Transfer::step_at(uint64_t offset) const {
  const DownloadTarget::Stretch stretch = target->stretch_at(offset);
  Step step{std::min(stretch.end, end), stretch.is_held};
  if (step.is_held) return step;
  for (const LocalBytes& local : local_bytes) {
    if (local.offset <= offset && offset < local.end) return {std::min({stretch.end, end, local.end}), false, &local};
    if (local.offset > offset) step.end = std::min(step.end, local.offset);
  }
  return step;
}

TransferSizes Transfer::sizes() const {
  TransferSizes sizes;
  for (uint64_t offset = 0; offset < end;) {
    const Step step = step_at(offset);
    const uint64_t bytes = step.end - std::exchange(offset, step.end);
    if (step.is_held) continue;
    sizes.write_bytes += bytes;
    if (step.local == nullptr) {
      sizes.fetch_bytes += bytes;
    } else if (step.local->is_freed_afterwards) {
      sizes.freed_bytes += bytes;
    }
  }
  return sizes;
}

std::optional<Scan> Transfer::scan(bool may_write, Repository& repository, TransferCounts& counts,
                                   const Cancellation& cancellation) {
  std::string hub_header;
  if (is_whole() && !remade_header.empty()) {
    hub_header = fetch_header(repository, file, cancellation);
    check_same_tensors(file, hub_header, remade_header);
  }
  if (!is_whole()) target->distrust_holes();
  Scan found(file, is_whole(), grid, shard, hub_header);
  const auto sink = [&](bool writes, std::atomic<uint64_t>& count) -> ByteSink {
    return [&, writes](std::span<const std::byte> bytes) {
      if (writes) target->write(found.offset(), bytes);
      found.add(bytes);
      count += bytes.size();
      cancellation.throw_if_requested();
    };
  };
  while (found.offset() < end) {
    const uint64_t offset = found.offset();
    const Step step = step_at(offset);
    if (step.is_held) {
      target->replay(offset, step.end, sink(false, counts.reread_bytes));
      if (found.offset() < step.end && !may_write) return std::nullopt;
      continue;
    }
    if (step.local == nullptr || !step.local->replay(offset, step.end, sink(true, counts.reread_bytes))) {
      repository.read(file, offset, step.end - offset, sink(true, counts.fetched_bytes), cancellation);
    }
    require(found.offset() == step.end, "a step gives all of its bytes");
  }
  return found;
}

Scan Transfer::run(Repository& repository, TransferCounts& counts, const Notice& notice,
                   const Cancellation& cancellation) {
  for (size_t tries = 1;; ++tries) {
    if (std::optional<Scan> found = scan(true, repository, counts, cancellation); found && found->passes_digest()) {
      const auto fits = [](uint64_t recorded, uint64_t fetched) {
        return recorded == kUnknownChecksum || recorded == fetched;
      };
      const std::vector<uint64_t>& fetched = found->extent_checksums();
      if (!recorded_checksums.empty() &&
          !std::equal(recorded_checksums.begin(), recorded_checksums.begin() + std::ssize(fetched), fetched.begin(),
                      fits)) {
        target->start_over();
        throw OtherWeights(
            fmt::format("the Hub's {} has other weights than the folder had; put that shard back, or to install the "
                        "Hub's, delete {} there",
                        quote(file.path), quote(kChecksumTableName)));
      }
      target->finish(*found);
      return std::move(*found);
    }
    if (!may_overwrite) {
      target->forget_copy();
      throw OtherWeights(
          fmt::format("{} was there before set-up, and differs from the Hub's; move it away, or to keep these weights, "
                      "delete {} in its "
                      "folder and choose another --model-root",
                      quote(file.path), quote(kOriginName)));
    }
    target->start_over();
    local_bytes.clear();
    if (!remade_header.empty()) local_bytes.push_back(local_bytes_in_memory(std::string(remade_header)));
    if (tries == kMostTries) {
      fail("{} failed the Hub's checksum {} times; check HF_ENDPOINT, any proxy and the drive", quote(file.path),
           tries);
    }
    notice(fmt::format("{} fails the Hub's checksum, so it is fetched again", quote(file.path)));
  }
}

bool Transfer::passes_digest(Repository& repository, TransferCounts& counts, const Cancellation& cancellation) {
  require(is_whole() && sizes().write_bytes == 0, "only a whole file is checked");
  std::optional<Scan> found = scan(false, repository, counts, cancellation);
  return found && found->passes_digest();
}

}  // namespace millrace
