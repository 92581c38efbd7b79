#include "compute/vulkan/vulkan_backend.h"

#include "base/error.h"

namespace millrace::vulkan {

std::string VulkanBackend::description() const {
  const Adapter& adapter = device_->adapter();
  const char* access = link_.access() == HostAccess::kInPlace        ? ", sharing the host's memory"
                       : link_.access() == HostAccess::kStagedCopies ? ", with staged copies"
                                                                     : "";
  return fmt::format("Vulkan GPU {} ({}, {}{})", adapter.number, adapter.name, format_bytes(adapter.memory_bytes),
                     access);
}

// A kernel copies whole words, so that they do not wait behind the link's large copies.
void VulkanBackend::copy_bytes(const Place& from, const Place& to, size_t size_bytes) {
  if ((from.address | to.address | size_bytes) % sizeof(float) != 0) return queue_.lane().copy(from, to, size_bytes);
  const auto row_at = [&](const Place& start) {
    return Rows::dense(pointer_to(start.address), 1, size_bytes / sizeof(float));
  };
  copy(row_at(from), row_at(to));
}

void VulkanBackend::upload(std::span<const std::byte> host, void* destination) {
  for (size_t done = 0; done < host.size(); done += kMostListBytes) {
    const std::span<const std::byte> piece = host.subspan(done, std::min(kMostListBytes, host.size() - done));
    copy_bytes(queue_.stage(piece), queue_.heap().place_of(address_of(destination) + done), piece.size());
  }
}

void VulkanBackend::download(const void* source, std::span<std::byte> host) {
  for (size_t done = 0; done < host.size(); done += kMostListBytes) {
    const size_t size_bytes = std::min(kMostListBytes, host.size() - done);
    const Place results = queue_.take_results(size_bytes);
    copy_bytes(queue_.heap().place_of(address_of(source) + done), results, size_bytes);
    queue_.finish();
    std::copy_n(results.mapped, size_bytes, host.data() + done);
  }
}

void VulkanBackend::multiply(const Matrix& weights, Rows input, Rows output) {
  require(input.count == output.count && input.width == weights.columns && output.width == weights.rows,
          "a product's shapes agree");
  if (input.count == 0) return;
  const Job job{weights, input, output};
  queue_.begin_product(input, output);
  vulkan::multiply(queue_, {&job, 1});
}

void VulkanBackend::multiply_listed(std::span<const ListedProduct> products, Rows input,
                                    std::span<const uint32_t> input_rows) {
  std::vector<Job> jobs;
  jobs.reserve(products.size());
  for (const auto& [weights, first, output] : products) {
    jobs.push_back(input_rows.empty() ? Job{weights, input.rows(first, output.count), output}
                                      : Job{weights, input, output, input_rows.subspan(first, output.count)});
  }
  queue_.begin_step();
  vulkan::multiply(queue_, jobs);
}

const Route* VulkanBackend::queue_routes(const RouterWeights& weights, Rows logits) {
  const Place routes = queue_.take_results(logits.count * weights.experts_per_row * sizeof(Route));
  vulkan::route(queue_, weights, logits, routes.address);
  return reinterpret_cast<const Route*>(routes.mapped);
}

}  // namespace millrace::vulkan
