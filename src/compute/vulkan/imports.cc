#include "compute/vulkan/imports.h"

#include <map>
#include <mutex>

#include "base/units.h"

namespace millrace::vulkan {

struct Imports::Windows {
  std::shared_ptr<const Device> device;
  uint64_t limit_bytes = 0;
  uint64_t imported_bytes = 0;
  std::mutex mutex;
  std::map<const std::byte*, Allocation, std::greater<>> by_start;
};

Imports::Imports(std::shared_ptr<const Device> device, bool is_for_kernels)
    : windows_(std::make_shared<Windows>()), is_for_kernels_(is_for_kernels) {
  const Adapter& adapter = device->adapter();
  windows_->limit_bytes = adapter.import_alignment_bytes > 0 ? adapter.most_imported_bytes : 0;
  windows_->device = std::move(device);
}

bool Imports::try_to_import(const HostMemory& memory) {
  if (memory.size_bytes() == 0 || find(memory.bytes()).second > 0) return true;
  const HostMemory& whole = memory.whole();
  const Adapter& adapter = windows_->device->adapter();
  whole.set_pin(nullptr);  // It may have another GPU's.
  const std::lock_guard lock(windows_->mutex);
  if (windows_->imported_bytes + whole.size_bytes() > windows_->limit_bytes) return false;

  const uint64_t size_bytes = round_up(whole.size_bytes(), adapter.import_alignment_bytes);
  const uint64_t overlap_bytes = is_for_kernels_ ? std::min(128 * kMiB, adapter.most_allocation_bytes / 2) : 0;
  decltype(Windows::by_start) imported;
  for (uint64_t offset = 0;; offset += adapter.most_allocation_bytes - overlap_bytes) {
    const std::span pages(whole.data() + offset, std::min(adapter.most_allocation_bytes, size_bytes - offset));
    std::optional<Allocation> window = Allocation::import_pages(*windows_->device, pages, is_for_kernels_);
    if (!window) {
      if (!is_for_kernels_) windows_->limit_bytes = windows_->imported_bytes;
      return false;
    }
    imported.emplace(pages.data(), std::move(*window));
    if (offset + pages.size() == size_bytes) break;
  }
  windows_->by_start.merge(imported);
  windows_->imported_bytes += size_bytes;
  whole.set_pin(std::shared_ptr<std::byte>(whole.data(), [windows = windows_, size_bytes](const std::byte* start) {
    const std::lock_guard unpinning(windows->mutex);
    windows->by_start.erase(windows->by_start.upper_bound(start + size_bytes), windows->by_start.upper_bound(start));
    windows->imported_bytes -= size_bytes;
  }));
  return true;
}

std::pair<Place, size_t> Imports::find(std::span<const std::byte> bytes) const {
  const std::lock_guard lock(windows_->mutex);
  const auto window = windows_->by_start.lower_bound(bytes.data());
  if (window == windows_->by_start.end()) return {};
  const uint64_t offset = address_of(bytes.data()) - address_of(window->first);
  if (offset >= window->second.size_bytes()) return {};
  return {window->second.start().plus(offset), std::min<uint64_t>(bytes.size(), window->second.size_bytes() - offset)};
}

}  // namespace millrace::vulkan
