#include "support/fake_link.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/error.h"
#include "base/units.h"

namespace millrace {
namespace {

using Bytes = FakeLink::Bytes;

constexpr std::array kQueueNames = {"an operation", "an upload", "a download"};

bool overlap(Bytes left, Bytes right) {
  return left.data() < right.data() + right.size() && right.data() < left.data() + left.size();
}

size_t hash_of(Bytes bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

void join(std::array<uint64_t, 3>& clock, const std::array<uint64_t, 3>& other) {
  for (size_t queue = 0; queue < clock.size(); ++queue) clock[queue] = std::max(clock[queue], other[queue]);
}

}  // namespace

class FakeLink::Allocation final : public Buffer {
 public:
  Allocation(FakeLink& link, size_t size_bytes) : link_(link), memory_(size_bytes) {
    link.allocations_[address()] = size_bytes;
    link.allocated_bytes += size_bytes;
    link.peak_allocated_bytes = std::max(link.peak_allocated_bytes, link.allocated_bytes);
  }
  // Freeing waits for operations, but is not trusted to wait for copies.
  ~Allocation() override {
    link_.pass(link_.mark_operations());
    link_.release(link_.allocations_, memory_.bytes());
    link_.allocated_bytes -= size_bytes();
  }

  std::byte* address() const override { return memory_.data(); }
  size_t size_bytes() const override { return memory_.size_bytes(); }

 private:
  FakeLink& link_;
  HostMemory memory_;
};

FakeLink::~FakeLink() {
  if (allocated_bytes > 0) report("a buffer outlives its backend");
}

std::unique_ptr<Buffer> FakeLink::allocate(size_t size_bytes) {
  if (on_call) on_call("allocate");
  if (size_bytes > free_memory_bytes())
    fail("out of GPU memory: {} more was refused; lower --gpu-memory", format_bytes(size_bytes));
  return std::make_unique<Allocation>(*this, size_bytes);
}

void FakeLink::pin(const HostMemory& memory) {
  if (memory.is_pinned() && pinned_.contains(memory.data())) return;
  if (on_call) on_call("pin");
  pinned_[memory.data()] = memory.size_bytes();
  memory.set_pin({memory.data(), [self = std::weak_ptr(self_), bytes = memory.bytes()](const void*) {
                    if (const auto link = self.lock()) (*link)->release((*link)->pinned_, bytes);
                  }});
}

void FakeLink::release(Regions& regions, Bytes bytes) {
  regions.erase(bytes.data());
  const auto uses_it = [&](const Copy& copy) {
    return overlap(copy.from, bytes) || overlap({copy.to, copy.from.size()}, bytes);
  };
  if (std::erase_if(copies_, uses_it) > 0) report("memory is freed while a copy may still use it");
}

FakeLink::Clock FakeLink::clock_of(const Fence& fence) {
  return fence ? static_cast<const Point*>(fence.get())->clock : Clock{};
}

void FakeLink::advance(Queue queue, const Fence& after) {
  join(ends_[queue], passed_);
  join(ends_[queue], clock_of(after));
  ++ends_[queue][queue];
}

void FakeLink::use(Queue queue, std::string_view name, Bytes bytes, bool writes, const Regions& regions) {
  if (bytes.empty()) return;
  auto region = regions.upper_bound(bytes.data());
  if (region == regions.begin() || (--region, bytes.data() + bytes.size() > region->first + region->second))
    report(fmt::format("{} uses memory that is not {}", name, &regions == &pinned_ ? "pinned" : "the backend's"));
  for (const Queue other : {kOperations, kUploads, kDownloads}) {
    for (auto earlier = uses_[other].rbegin(); earlier != uses_[other].rend(); ++earlier) {
      if (earlier->number <= ends_[queue][other]) break;
      if ((writes || earlier->writes) && overlap(bytes, earlier->bytes))
        report(fmt::format("no fence puts {} after {} that uses the same memory", name, kQueueNames[other]));
    }
  }
  uses_[queue].push_back({ends_[queue][queue], bytes, writes});
}

void FakeLink::queue_operation(std::string_view name, const std::vector<Bytes>& read,
                               const std::vector<Bytes>& written) {
  if (on_call) on_call(name);
  advance(kOperations, nullptr);
  for (const Bytes bytes : read) use(kOperations, name, bytes, false, allocations_);
  for (const Bytes bytes : written) use(kOperations, name, bytes, true, allocations_);
}

Fence FakeLink::start_copy(Queue queue, Bytes from, std::byte* to, const Fence& after) {
  const bool is_upload = queue == kUploads;
  const char* name = is_upload ? "start_upload" : "start_download";
  if (on_call) on_call(name);
  advance(queue, after);
  use(queue, name, from, false, is_upload ? pinned_ : allocations_);
  use(queue, name, {to, from.size()}, true, is_upload ? allocations_ : pinned_);
  (is_upload ? bytes_uploaded : bytes_downloaded) += from.size();
  copies_.push_back({queue, ends_[queue][queue], from, to});
  return std::make_shared<Point>(Point{ends_[queue], !is_upload && downloads_linger});
}

Fence FakeLink::start_upload(Bytes host, void* destination, const Fence& after) {
  return start_copy(kUploads, host, static_cast<std::byte*>(destination), after);
}

Fence FakeLink::start_download(const void* source, std::span<std::byte> host, const Fence& after) {
  return start_copy(kDownloads, {static_cast<const std::byte*>(source), host.size()}, host.data(), after);
}

Fence FakeLink::mark_operations() { return std::make_shared<Point>(Point{ends_[kOperations]}); }

// Operations really run at once, so what they wait for has to be done now.
void FakeLink::hold_operations(const Fence& until) {
  join(ends_[kOperations], clock_of(until));
  do_copies(ends_[kOperations]);
}

void FakeLink::check_source(Copy& upload) {
  if (upload.hash && hash_of(upload.from) != upload.hash) report("an upload's source changes under it");
  upload.hash.reset();
}

void FakeLink::do_copies(const Clock& clock) {
  for (Copy& copy : copies_) {
    if (copy.done || copy.number > clock[copy.queue]) continue;
    // A download may write over the source of an upload that is done. use() has checked that a fence orders them.
    for (Copy& upload : copies_) {
      if (upload.queue == kUploads && upload.done && overlap(upload.from, {copy.to, copy.from.size()}))
        check_source(upload);
    }
    std::copy(copy.from.begin(), copy.from.end(), copy.to);
    if (copy.queue == kUploads) copy.hash = hash_of(copy.from);
    copy.done = true;
  }
}

bool FakeLink::has_passed(const Fence& fence) {
  Clock joined = clock_of(fence);
  join(joined, passed_);
  if (joined == passed_) return true;
  const auto& point = *static_cast<const Point*>(fence.get());
  if (point.lingers || point.denials++ < denials) return false;
  wait_for(fence);
  return true;
}

void FakeLink::wait_for(const Fence& fence) {
  if (!is_lost) return pass(fence);
  copies_.clear();
  passed_ = {ends_[kOperations][kOperations], ends_[kUploads][kUploads], ends_[kDownloads][kDownloads]};
  fail("the GPU is lost; restart");
}

void FakeLink::pass(const Fence& fence) {
  join(passed_, clock_of(fence));
  do_copies(passed_);
  for (Copy& copy : copies_) {
    if (copy.queue == kUploads && copy.number <= passed_[kUploads]) check_source(copy);
  }
  std::erase_if(copies_, [&](const Copy& copy) { return copy.number <= passed_[copy.queue]; });
  for (const Queue queue : {kOperations, kUploads, kDownloads}) {
    while (!uses_[queue].empty() && uses_[queue].front().number <= passed_[queue]) uses_[queue].pop_front();
  }
}

// Later mistakes mostly follow from the first.
void FakeLink::report(const std::string& mistake) {
  if (!std::exchange(has_reported_, true)) ADD_FAILURE() << "fake GPU: " << mistake;
}

}  // namespace millrace
