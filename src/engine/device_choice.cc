#include "engine/device_choice.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/units.h"
#include "compute/cuda/search.h"

namespace millrace {
namespace {

std::string_view kind_in(std::string_view name) { return name.substr(0, name.find(':')); }

// None if `name` has no number after a colon.
std::optional<int> number_in(std::string_view name) {
  return parse_whole<uint16_t>(name.substr(std::min(name.size(), kind_in(name).size() + 1)));
}

// Each GPU is tried only once, since a second trial could fail for lack of the memory that the model has taken.
GpuSearch find_gpu_once(std::optional<int> wanted) {
  static std::mutex mutex;
  static std::map<std::optional<int>, GpuSearch> searches;
  const std::lock_guard lock(mutex);
  if (!searches.contains(wanted)) searches.emplace(wanted, find_gpu(wanted));
  return searches.at(wanted);
}

DeviceChoice choose_usable_cuda_gpus(const Notice& notice) {
  const GpuSearch best = find_gpu_once(std::nullopt);
  std::vector<std::string> failures = best.failures;
  DeviceChoice choice{{}, true, best.reason};
  if (best.ordinal) choice.gpus.push_back({*best.ordinal});
  for (int ordinal = 0; best.ordinal && ordinal < count_gpus(); ++ordinal) {
    if (ordinal == best.ordinal) continue;
    const GpuSearch other = find_gpu_once(ordinal);
    if (other.ordinal) choice.gpus.push_back({ordinal});
    for (const std::string& line : other.failures) {
      if (std::ranges::count(failures, line) == 0) failures.push_back(line);
    }
  }
  if (notice) std::ranges::for_each(failures, notice);
  return choice;
}

[[noreturn]] void refuse_device(std::string_view name, std::string_view reason, std::string_view remedy) {
  fail("--device {} cannot be used, since {}; {}, or use --device cpu", quote(name), reason, remedy);
}

ChosenGpu find_named_cuda_gpu(std::string_view name, const Notice& notice) {
  const GpuSearch search = find_gpu_once(number_in(name));
  if (!search.ordinal) refuse_device(name, search.reason, search.remedy);
  if (notice) std::ranges::for_each(search.failures, notice);
  return {*search.ordinal};
}

// Cards come before integrated GPUs and software, and then those with the most memory.
void sort_by_promise(std::vector<VulkanGpu>& gpus, bool cuda_has_nvidia) {
  std::ranges::stable_sort(gpus, std::greater(), [&](const VulkanGpu& gpu) {
    return std::tuple(!gpu.is_software, !(cuda_has_nvidia && gpu.is_nvidia), !gpu.shares_host_memory, gpu.memory_bytes);
  });
}

std::string describe_failure(const VulkanGpu& gpu, const GpuTrial& trial) {
  return fmt::format("{} did not pass its self-test: {}", name_of(gpu), trial.fault);
}

ChosenGpu find_named_vulkan_gpu(std::string_view name, bool lists_cuda, const Notice& notice,
                                const Cancellation& cancellation) {
  auto [gpus, reason, remedy] = find_vulkan_gpus();
  if (gpus.empty()) refuse_device(name, reason, remedy);
  if (const std::optional<int> number = number_in(name)) {
    if (*number >= std::ssize(gpus))
      refuse_device(name, fmt::format("there is no Vulkan GPU {}", *number),
                    fmt::format("choose from 0 to {}", gpus.size() - 1));
    gpus = {gpus[*number]};
  }
  sort_by_promise(gpus, lists_cuda);
  std::vector<std::string> failures;
  for (const VulkanGpu& gpu : gpus) {
    // Software would be a poor stand-in for the card that the user meant.
    if (gpu.is_software && !gpus.front().is_software) break;
    const GpuTrial trial = try_vulkan_gpu(gpu, Recall::kOnlyAPass, notice, cancellation);
    if (trial.fault.empty()) {
      if (notice) std::ranges::for_each(failures, notice);
      return {gpu.number, trial.access};
    }
    failures.push_back(describe_failure(gpu, trial));
  }
  refuse_device(name, cause_of(failures.front()), remedy_of(failures.front()));
}

}  // namespace

std::vector<std::string_view> parse_device_list(std::string_view list) {
  std::vector<std::string_view> names = split_list(list);
  const auto is_known = [](std::string_view name) {
    const bool is_gpu = kind_in(name) == "cuda" || kind_in(name) == "vulkan";
    return name == "cpu" || (is_gpu && (name == kind_in(name) || number_in(name)));
  };
  if (!std::ranges::all_of(names, is_known)) {
    fail("unknown device {}; use auto, or one or more of cpu, cuda, cuda:N, vulkan and vulkan:N, such as cpu,cuda",
         quote(list));
  }
  return names;
}

void add_helpful_gpus(DeviceChoice& choice, std::vector<VulkanGpu> gpus, const GpuTester& test, const Notice& notice) {
  const bool has_cuda = !choice.gpus.empty();
  sort_by_promise(gpus, has_cuda);
  std::optional<std::string> driver;
  for (const VulkanGpu& gpu : gpus) {
    // One card may be listed by several drivers. Beside a card, the CPU makes as good use of the host's memory.
    const bool may_be_taken = (has_cuda && gpu.is_nvidia) || (driver && driver != gpu.driver);
    if (gpu.is_software || may_be_taken || (gpu.shares_host_memory && !choice.gpus.empty())) continue;
    const GpuTrial trial = test(gpu);
    if (!trial.fault.empty() && gpu.lack.empty() && notice) notice(describe_failure(gpu, trial));
    const bool helps = trial.fault.empty() && trial.is_faster();
    if (choice.gpus.empty()) {
      choice.reason = helps                 ? "it passed its self-test and is faster than the CPU"
                      : trial.fault.empty() ? name_of(gpu) + " is no faster"
                                            : cause_of(describe_failure(gpu, trial));
    } else if (helps && has_cuda) {
      choice.reason = "CUDA comes first";
    }
    if (!helps) continue;
    choice.gpus.push_back({gpu.number, trial.access});
    driver = gpu.driver;
  }
}

DeviceChoice choose_devices(std::string_view device, const Notice& notice, const Cancellation& cancellation) {
  if (device == "auto") {
    DeviceChoice choice = choose_usable_cuda_gpus(notice);
    VulkanSearch search = find_vulkan_gpus();
    if (choice.gpus.empty())
      choice.reason += ", and " + (search.gpus.empty() ? search.reason : "Vulkan has only a software driver");
    add_helpful_gpus(
        choice, std::move(search.gpus),
        [&](const VulkanGpu& gpu) { return try_vulkan_gpu(gpu, Recall::kAnyResult, notice, cancellation); }, notice);
    return choice;
  }
  const std::vector<std::string_view> names = parse_device_list(device);
  const bool lists_cuda = std::ranges::count(names, "cuda", kind_in) > 0;
  DeviceChoice choice;
  for (const std::string_view name : names) {
    choice.has_cpu |= name == "cpu";
    if (kind_in(name) == "cuda") choice.gpus.push_back(find_named_cuda_gpu(name, notice));
    if (kind_in(name) == "vulkan") choice.gpus.push_back(find_named_vulkan_gpu(name, lists_cuda, notice, cancellation));
  }
  return choice;
}

}  // namespace millrace
