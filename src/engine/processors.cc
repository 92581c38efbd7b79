#include "engine/processors.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/system.h"
#include "base/units.h"
#include "compute/cpu/cpu_backend.h"
#include "compute/cuda/gpu.h"

namespace millrace {
namespace {

struct DeviceChoice {
  std::vector<int> gpus;
  bool has_cpu = false;
  std::string reason;
};

// None if `name` is not cuda:N.
std::optional<int> ordinal_in(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  return parse_whole<uint16_t>(name.substr(kPrefix.size()));
}

// Each GPU is tried only once, since a second trial could fail for lack of the memory that the model has taken.
GpuSearch find_gpu_once(std::optional<int> wanted) {
  static std::mutex mutex;
  static std::map<std::optional<int>, GpuSearch> searches;
  const std::lock_guard lock(mutex);
  if (!searches.contains(wanted)) searches.emplace(wanted, find_gpu(wanted));
  return searches.at(wanted);
}

DeviceChoice choose_all_usable(const Notice& notice) {
  const GpuSearch best = find_gpu_once(std::nullopt);
  std::vector<std::string> failures = best.failures;
  DeviceChoice choice{{}, true, best.reason};
  if (best.ordinal) choice.gpus.push_back(*best.ordinal);
  for (int ordinal = 0; best.ordinal && ordinal < count_gpus(); ++ordinal) {
    if (ordinal == best.ordinal) continue;
    const GpuSearch other = find_gpu_once(ordinal);
    if (other.ordinal) choice.gpus.push_back(ordinal);
    for (const std::string& line : other.failures) {
      if (std::ranges::count(failures, line) == 0) failures.push_back(line);
    }
  }
  if (notice) std::ranges::for_each(failures, notice);
  return choice;
}

int find_named_gpu(std::string_view name, const Notice& notice) {
  const GpuSearch search = find_gpu_once(ordinal_in(name));
  if (!search.ordinal)
    fail("--device {} cannot be used, since {}; {}, or use --device cpu", quote(name), search.reason, search.remedy);
  if (notice) std::ranges::for_each(search.failures, notice);
  return *search.ordinal;
}

DeviceChoice choose_devices(const DeviceOptions& options) {
  if (options.make_backend && options.device.find(',') == std::string_view::npos) return {{0}};
  if (options.device == "auto") return choose_all_usable(options.notice);
  const std::vector<std::string_view> names = split_list(options.device);
  const auto is_known = [](std::string_view name) { return name == "cpu" || name == "cuda" || ordinal_in(name); };
  if (!std::ranges::all_of(names, is_known)) {
    fail("unknown device {}; use auto, or one or more of cpu, cuda and cuda:N, such as cpu,cuda",
         quote(options.device));
  }
  DeviceChoice choice;
  for (const std::string_view name : names) {
    choice.has_cpu |= name == "cpu";
    if (name != "cpu") choice.gpus.push_back(options.make_backend ? 0 : find_named_gpu(name, options.notice));
  }
  return choice;
}

}  // namespace

Processors open_processors(const DeviceOptions& options, const Cancellation& cancellation) {
  const DeviceChoice choice = choose_devices(options);
  Processors processors;
  processors.reason = choice.reason;
  processors.cpu_threads = options.threads > 0 ? options.threads : usable_cores();
  for (const int ordinal : choice.gpus) {
    (processors.main ? processors.side_gpus.emplace_back() : processors.main) =
        options.make_backend ? options.make_backend(processors.cpu_threads, cancellation)
                             : make_cuda_backend(ordinal, cancellation);
  }
  if (!processors.main) {
    processors.main = std::make_unique<CpuBackend>(processors.cpu_threads, cancellation);
  } else if (choice.has_cpu && !(options.device == "auto" && processors.main->link()->shares_host_memory())) {
    // The thread that drives the GPU keeps a core busy.
    if (options.threads == 0) processors.cpu_threads = std::max<size_t>(processors.cpu_threads, 2) - 1;
    processors.side_cpu = std::make_unique<CpuBackend>(processors.cpu_threads, cancellation);
  }
  return processors;
}

uint64_t Processors::share_of_card(Backend& gpu) const {
  const auto is_same_card = [&](const auto& other) { return other->link()->card() == gpu.link()->card(); };
  return gpu.link()->free_memory_bytes() /
         (std::ranges::count_if(side_gpus, is_same_card) + (is_same_card(main) ? 1 : 0));
}

MemoryBudgets Processors::budgets(std::optional<uint64_t> host_bytes, std::optional<uint64_t> gpu_bytes,
                                  const Notice& notice) const {
  MemoryBudgets budgets = find_budgets(host_bytes, gpu_bytes, main->link(), notice);
  if (budgets.gpu_bytes) budgets.gpu_bytes = std::min(*budgets.gpu_bytes, share_of_card(*main));
  return budgets;
}

Helpers Processors::helpers(std::optional<uint64_t> gpu_bytes) const {
  Helpers helpers{side_cpu != nullptr};
  for (const auto& gpu : side_gpus)
    helpers.gpu_bytes.push_back(std::min(gpu_bytes.value_or(UINT64_MAX), share_of_card(*gpu)));
  return helpers;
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
