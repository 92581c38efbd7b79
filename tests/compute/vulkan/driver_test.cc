// What the Vulkan backend does about drivers: their limits, their refusals and their failures.
#include <numeric>

#include "base/random.h"
#include "compute/cpu/cpu_backend.h"
#include "compute/self_test.h"
#include "support/files.h"
#include "support/vulkan.h"

namespace millrace {
namespace {

// The driver's own functions, and what has become of those that stand in for them.
struct Interception {
  PFN_vkAllocateMemory allocate = nullptr;
  PFN_vkFreeMemory free = nullptr;
  PFN_vkQueueSubmit submit = nullptr;
  size_t allocations = 0;  // Live ones.
  uint64_t largest_bytes = 0;
  size_t imports_left = SIZE_MAX;
  VkResult submission = VK_SUCCESS;
} intercepted;

bool is_import(const VkMemoryAllocateInfo& info) {
  for (const auto* part = static_cast<const VkBaseInStructure*>(info.pNext); part != nullptr; part = part->pNext) {
    if (part->sType == VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT) return true;
  }
  return false;
}

class Driver : public testing::TestWithParam<int>, protected OnVulkan {
 protected:
  Driver() {
    intercepted = {instance->vkAllocateMemory, instance->vkFreeMemory, instance->vkQueueSubmit};
    instance->vkAllocateMemory = [](VkDevice device, const VkMemoryAllocateInfo* info, const VkAllocationCallbacks*,
                                    VkDeviceMemory* memory) {
      if (is_import(*info) && intercepted.imports_left == 0) return VK_ERROR_INVALID_EXTERNAL_HANDLE;
      intercepted.imports_left -= is_import(*info) ? 1 : 0;
      ++intercepted.allocations;
      intercepted.largest_bytes = std::max<uint64_t>(intercepted.largest_bytes, info->allocationSize);
      return intercepted.allocate(device, info, nullptr, memory);
    };
    instance->vkFreeMemory = [](VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks*) {
      --intercepted.allocations;
      intercepted.free(device, memory, nullptr);
    };
    instance->vkQueueSubmit = [](VkQueue queue, uint32_t count, const VkSubmitInfo* infos, VkFence fence) {
      return intercepted.submission != VK_SUCCESS ? intercepted.submission
                                                  : intercepted.submit(queue, count, infos, fence);
    };
  }

  static HostMemory numbered(size_t size_bytes) {
    HostMemory memory(size_bytes);
    std::iota(memory.as<uint32_t>(), memory.as<uint32_t>() + size_bytes / 4, 1);
    return memory;
  }

  // In pieces that fit any allocation, and that begin at odd addresses.
  static void expect_round_trip(Backend& backend, size_t size_bytes, size_t piece_bytes) {
    const HostMemory sent = numbered(size_bytes);
    const HostMemory back(size_bytes);
    Link& link = *backend.link();
    link.pin(sent);
    link.pin(back);
    const auto own = backend.allocate(piece_bytes);
    Fence last;
    for (size_t first = 0; first < size_bytes; first += piece_bytes) {
      const size_t count = std::min(piece_bytes, size_bytes - first);
      last = link.start_upload(sent.bytes().subspan(first, count), own->address(), last);
      last = link.start_download(own->address(), back.bytes().subspan(first, count), last);
    }
    link.wait_for(last);
    EXPECT_TRUE(std::ranges::equal(sent.bytes(), back.bytes()));
  }
};
MILLRACE_TEST_ON_VULKAN(Driver);

TEST_P(Driver, ManyBuffersShareFewAllocationsAndGiveThemBack) {
  const auto backend = open(HostAccess::kDirectCopies);
  const size_t at_first = intercepted.allocations;
  Random random(1);
  std::vector<std::unique_ptr<Buffer>> buffers(300);
  for (size_t turn = 0; turn < 3 * buffers.size(); ++turn) {
    const size_t index = turn < buffers.size() ? turn : random.below(buffers.size());
    std::vector<uint32_t> words(1 + random.below(9000), 7);
    buffers[index].reset();
    buffers[index] = backend->allocate(4 * words.size());
    backend->download(buffers[index]->address(), std::as_writable_bytes(std::span(words)));
    ASSERT_THAT(words, testing::Each(0U));
    std::ranges::fill(words, index + 1);
    backend->upload(std::as_bytes(std::span(words)), buffers[index]->address());
  }
  EXPECT_LT(intercepted.allocations - at_first, 15U);
  for (size_t index = 0; index < buffers.size(); ++index) {
    std::vector<uint32_t> words(buffers[index]->size_bytes() / 4);
    backend->download(buffers[index]->address(), std::as_writable_bytes(std::span(words)));
    ASSERT_THAT(words, testing::Each(index + 1));
  }
  buffers.clear();
  EXPECT_EQ(intercepted.allocations, at_first);
}

TEST_P(Driver, UploadsOfManyTimesTheRingArriveWhole) {
  const auto backend = open(HostAccess::kInPlace);
  const HostMemory sent = numbered(21 * kMiB);
  const HostMemory back(sent.size_bytes());
  const auto own = backend->allocate(sent.size_bytes());
  backend->upload(sent.bytes(), own->address());
  backend->download(own->address(), back.bytes());
  EXPECT_TRUE(std::ranges::equal(sent.bytes(), back.bytes()));
}

TEST_P(Driver, HostMemoryLargerThanAnAllocationIsImportedInWindows) {
  adapter.most_allocation_bytes = 8 * kMiB;
  expect_round_trip(*open(HostAccess::kDirectCopies), 20 * kMiB, 3 * kMiB + 1);

  const auto backend = open(HostAccess::kInPlace);
  const size_t at_first = intercepted.allocations;
  {
    constexpr size_t kPieceBytes = 3 * kMiB;
    const HostMemory host = numbered(21 * kMiB);
    backend->gpu()->pin(host);
    const auto own = backend->allocate(kPieceBytes);
    std::vector<std::byte> seen(kPieceBytes);
    for (size_t first = 0; first < host.size_bytes(); first += kPieceBytes) {
      const std::span piece = host.bytes().subspan(first, kPieceBytes);
      backend->copy(Rows::dense(const_cast<std::byte*>(backend->gpu()->address_of(piece)), 1, kPieceBytes / 4),
                    Rows::dense(own->address(), 1, kPieceBytes / 4));
      backend->download(own->address(), seen);
      EXPECT_TRUE(std::ranges::equal(seen, piece));
    }
  }
  EXPECT_EQ(intercepted.allocations, at_first);
  EXPECT_LE(intercepted.largest_bytes, 8 * kMiB);
  EXPECT_THAT(error_of([&] { backend->allocate(9 * kMiB); }), HasSubstr("allocates at most"));
}

TEST_P(Driver, OneThatRefusesImportsGetsStagedCopies) {
  intercepted.imports_left = 0;
  const auto backend = open(HostAccess::kInPlace);
  ASSERT_NE(backend->link(), nullptr);
  EXPECT_THAT(backend->description(), HasSubstr("staged copies"));
  expect_round_trip(*backend, 50 * kMiB, 19 * kMiB + 3);
}

TEST_P(Driver, ALaterRefusalIsStagedWithALinkAndAnErrorWithout) {
  const auto copying = open(HostAccess::kDirectCopies);
  const auto in_place = open(HostAccess::kInPlace);
  intercepted.imports_left = 1;
  expect_round_trip(*copying, 2 * kMiB, kMiB);
  EXPECT_THAT(error_of([&] { in_place->gpu()->pin(HostMemory(kMiB)); }), HasSubstr("lower --memory"));
}

TEST_P(Driver, NoMoreIsImportedThanSuitsIt) {
  adapter.most_imported_bytes = 3 * kMiB;
  const auto backend = open(HostAccess::kDirectCopies);
  intercepted.imports_left = 10;
  expect_round_trip(*backend, 2 * kMiB, kMiB);
  EXPECT_EQ(intercepted.imports_left, 9U);
}

TEST_P(Driver, ALostDeviceIsAnErrorFromThenOn) {
  const auto backend = open(HostAccess::kDirectCopies);
  const auto own = backend->allocate(64);
  const Rows row = Rows::dense(own->address(), 1, 16);
  backend->add(row, row);
  intercepted.submission = VK_ERROR_DEVICE_LOST;
  const auto is_clear = AllOf(HasSubstr("the device was lost"), HasSubstr("--device cpu"));
  EXPECT_THAT(error_of([&] { backend->finish(); }), is_clear);
  intercepted.submission = VK_SUCCESS;
  std::array<std::byte, 4> bytes{};
  EXPECT_THAT(error_of([&] { backend->download(own->address(), bytes); }), is_clear);
}

// Every GPU of that kind has 128 registers for a thread, and so other shapes of workgroups.
TEST_P(Driver, TheShapesForApplesAndIntelsGpusGiveTheSameBits) {
  adapter.has_many_registers = !adapter.has_many_registers;
  CpuBackend cpu(1);
  for (const KernelVerdict& verdict : compare_kernels(*open(HostAccess::kInPlace), cpu, true))
    EXPECT_TRUE(verdict.has_same_bits) << verdict.kernel;
}

}  // namespace
}  // namespace millrace
