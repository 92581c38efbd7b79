#include "engine/processors.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "base/units.h"
#include "compute/cpu/cpu_backend.h"
#include "compute/cuda/search.h"
#include "engine/device_choice.h"

namespace millrace {
namespace {

DeviceChoice choose_for_tests(std::string_view device) {
  if (device.find(',') == std::string_view::npos) return {{{}}};
  const std::vector<std::string_view> names = parse_device_list(device);
  const auto cpus = static_cast<size_t>(std::ranges::count(names, "cpu"));
  return {std::vector<ChosenGpu>(names.size() - cpus), cpus > 0};
}

// A GPU reads weights in place only if it works alone, since the others would take them from the same buffers.
std::unique_ptr<Backend> open_gpu(const ChosenGpu& gpu, bool is_alone, const Cancellation& cancellation) {
  if (!gpu.vulkan_access) return make_cuda_backend(gpu.number, cancellation);
  const HostAccess most_direct = is_alone ? HostAccess::kInPlace : HostAccess::kDirectCopies;
  return make_vulkan_backend(gpu.number, std::max(*gpu.vulkan_access, most_direct), cancellation);
}

}  // namespace

Processors open_processors(const DeviceOptions& options, const Cancellation& cancellation) {
  const DeviceChoice choice = options.make_backend ? choose_for_tests(options.device)
                                                   : choose_devices(options.device, options.notice, cancellation);
  const bool is_auto = options.device == "auto";
  const bool is_alone = choice.gpus.size() == 1 && (is_auto || !choice.has_cpu);
  Processors processors;
  processors.reason = choice.reason;
  processors.cpu_threads = processors.all_threads = options.threads > 0 ? options.threads : usable_cores();
  for (const ChosenGpu& gpu : choice.gpus) {
    (processors.main ? processors.side_gpus.emplace_back() : processors.main) =
        options.make_backend ? options.make_backend(processors.cpu_threads, cancellation)
                             : open_gpu(gpu, is_alone, cancellation);
  }
  if (!processors.main) {
    processors.use_cpu_alone(choice.reason, cancellation);
  } else if (choice.has_cpu && !(is_auto && processors.main->gpu()->shares_host_memory())) {
    // The thread that drives the GPU keeps a core busy.
    if (options.threads == 0) processors.cpu_threads = std::max<size_t>(processors.cpu_threads, 2) - 1;
    processors.side_cpu = std::make_unique<CpuBackend>(processors.cpu_threads, cancellation);
  }
  return processors;
}

void Processors::use_cpu_alone(std::string why, const Cancellation& cancellation) {
  side_gpus.clear();
  side_cpu.reset();
  cpu_threads = all_threads;
  main = std::make_unique<CpuBackend>(cpu_threads, cancellation);
  reason = std::move(why);
}

MemoryShares Processors::share_memory(std::optional<uint64_t> host_bytes, std::optional<uint64_t> gpu_bytes,
                                      const Notice& notice) const {
  MemoryShares shares{{find_host_budget(host_bytes, notice)}, {side_cpu != nullptr}};
  MemoryBudgets& budgets = shares.budgets;
  if (main->gpu() != nullptr) budgets.most_buffer_bytes = main->gpu()->most_buffer_bytes();
  if (main->link() == nullptr) {
    budgets.gpu_reads_in_place = reads_in_place();
    if (budgets.gpu_reads_in_place) {
      const uint64_t usable_bytes = std::min(budgets.host_bytes, main->gpu()->free_memory_bytes());
      budgets.host_bytes =
          lower_budget(host_bytes ? std::optional(budgets.host_bytes) : std::nullopt, usable_bytes, "--memory", notice);
    }
    if (gpu_bytes && notice) {
      notice(fmt::format("--gpu-memory has no effect, since {}",
                         budgets.gpu_reads_in_place ? "the GPU shares the host's memory" : "the CPU computes"));
    }
    return shares;
  }

  std::vector<const Gpu*> gpus = {main->gpu()};
  for (const auto& gpu : side_gpus) gpus.push_back(gpu->gpu());
  // One budget pays for the host and for the GPUs that share its memory. The host then needs little but read buffers.
  const uint64_t shared_bytes =
      budgets.host_bytes -
      std::min(budgets.host_bytes, std::max(budgets.host_bytes / 8, std::min(2 * kGiB, budgets.host_bytes / 4 * 3)));
  const auto share_of = [&](const Gpu& gpu, const Notice& told) {
    uint64_t size_bytes = std::min(lower_budget(gpu_bytes, gpu.free_memory_bytes(), "--gpu-memory", told),
                                   gpu.free_memory_bytes() / std::ranges::count(gpus, gpu.card(), &Gpu::card));
    if (!gpu.shares_host_memory()) return size_bytes;
    size_bytes =
        std::min<uint64_t>(size_bytes, shared_bytes / std::ranges::count(gpus, true, &Gpu::shares_host_memory));
    budgets.host_bytes -= size_bytes;
    return size_bytes;
  };
  budgets.gpu_bytes = share_of(*gpus.front(), notice);
  for (const Gpu* gpu : std::span(gpus).subspan(1)) shares.helpers.gpu_bytes.push_back(share_of(*gpu, {}));
  return shares;
}

void Processors::leave_gpus_that_are_too_small(const StoredModel& model, std::optional<uint64_t> host_bytes,
                                               const Cancellation& cancellation) {
  if (reason.empty() || main->gpu() == nullptr) return;
  const MemoryBudgets budgets = share_memory(host_bytes, std::nullopt, {}).budgets;
  // What it cannot use would have to stream, and the drives are slower than any CPU.
  if (budgets.gpu_reads_in_place && budgets.host_bytes < find_host_budget(host_bytes, {}) / 3 * 2)
    return use_cpu_alone(fmt::format("the GPU can use only {} of the memory", format_bytes(budgets.host_bytes)),
                         cancellation);
  try {
    plan_memory(model.config, model.catalogue, budgets);
  } catch (const Error& error) {
    use_cpu_alone("with the GPU, " + cause_of(error.what()), cancellation);
  }
}

SideBackends Processors::keep_only(const Helpers& helpers) {
  if (!helpers.has_cpu) side_cpu.reset();
  SideBackends kept{{}, side_cpu.get()};
  for (size_t index = 0; index < side_gpus.size(); ++index) {
    if (helpers.gpu_bytes.at(index) > 0) kept.gpus.push_back(side_gpus[index].get());
  }
  std::erase_if(side_gpus, [&](const auto& gpu) { return std::ranges::count(kept.gpus, gpu.get()) == 0; });
  return kept;
}

std::string Processors::description() const {
  std::vector<std::string> helpers;
  helpers.reserve(side_gpus.size() + 1);
  for (const auto& gpu : side_gpus) helpers.push_back(gpu->description());
  if (side_cpu) helpers.push_back(side_cpu->description());
  return main->description() + (reason.empty() ? "" : ", since " + reason) +
         (helpers.empty() ? "" : fmt::format(", helped by {}", fmt::join(helpers, " and ")));
}

}  // namespace millrace
