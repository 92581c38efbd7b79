#include "support/backends.h"

#include <cctype>

#include "base/system.h"
#include "compute/cpu/cpu_backend.h"
#include "compute/cuda/search.h"
#include "compute/vulkan/search.h"
#include "support/fake_gpu.h"

namespace millrace {

std::optional<int> tested_vulkan_gpu() {
  return parse_whole<int>(environment_variable("MILLRACE_TEST_VULKAN_GPU").value_or(""));
}

const std::vector<BackendKind>& backend_kinds() {
  static const std::vector<BackendKind> kinds = [] {
    std::vector<BackendKind> found;
    for (const Kernels& kernels : supported_kernels()) {
      std::string name = kernels.instruction_set;
      std::erase_if(name, [](unsigned char character) { return std::isalnum(character) == 0; });
      found.push_back({name, true, [set = &kernels](size_t threads, const Cancellation& cancellation) {
                         return std::make_unique<CpuBackend>(threads, cancellation, *set);
                       }});
    }
    found.push_back({"FakeGpu", false, [](size_t threads, const Cancellation& cancellation) {
                       return std::make_unique<FakeGpu>(threads, cancellation);
                     }});
    if (const std::optional<int> gpu = find_gpu().ordinal) {
      found.push_back({"Cuda", false, [gpu](size_t /*threads*/, const Cancellation& cancellation) {
                         return make_cuda_backend(*gpu, cancellation);
                       }});
    }
    // scripts/test-vulkan and scripts/test-gpu name it, since a machine's own driver may well compute other bits.
    if (const std::optional<int> number = tested_vulkan_gpu()) {
      for (const auto& [name, access] :
           {std::pair("Vulkan", HostAccess::kDirectCopies), {"VulkanInPlace", HostAccess::kInPlace}}) {
        found.push_back({name, false,
                         [number, chosen = access](size_t /*threads*/, const Cancellation& cancellation) {
                           return make_vulkan_backend(*number, chosen, cancellation);
                         },
                         access != HostAccess::kInPlace});
      }
    }
    return found;
  }();
  return kinds;
}

std::vector<BackendKind> processor_kinds() {
  std::vector<BackendKind> kinds = backend_kinds();
  kinds.erase(kinds.begin() + 1, kinds.begin() + std::ssize(supported_kernels()));
  return kinds;
}

Table download_rows(Backend& backend, Rows rows) {
  Table table(rows.count, Floats(rows.width));
  for (size_t row = 0; row < rows.count; ++row) {
    backend.download(rows.row(row), std::as_writable_bytes(std::span(table[row])));
  }
  return table;
}

}  // namespace millrace
