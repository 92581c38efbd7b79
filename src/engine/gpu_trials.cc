#include "engine/gpu_trials.h"

#include <algorithm>

#include "base/disk_access.h"
#include "base/record.h"
#include "base/system.h"
#include "compute/cpu/cpu_backend.h"
#include "compute/gpu_backend.h"

namespace millrace {
namespace {

constexpr RecordFormat kGpuTrialFormat = {"MILLGPUT", 1, "delete it"};

std::filesystem::path trial_path(const VulkanGpu& gpu) {
  return user_state_folder() / "gpus" / fmt::format("{:016x}.trial", gpu.identity);
}

// A result is only a note. One that cannot be read or kept costs another few seconds.
std::optional<GpuTrial> load_trial(const VulkanGpu& gpu) try {
  RecordReader record(trial_path(gpu), kGpuTrialFormat);
  GpuTrial trial{record.take_text(), static_cast<HostAccess>(record.take<uint8_t>())};
  record.check(trial.access <= HostAccess::kStagedCopies);
  trial.verdicts.resize(record.take_count(13));
  for (KernelVerdict& verdict : trial.verdicts)
    verdict = {record.take_text(), record.take<uint8_t>() != 0, record.take<double>()};
  record.check_end();
  return trial;
} catch (const Error&) {
  return std::nullopt;
}

void keep_trial(const VulkanGpu& gpu, const std::optional<GpuTrial>& trial) try {
  const std::filesystem::path path = trial_path(gpu);
  if (!trial) return system_disk().remove(path);
  RecordWriter record(kGpuTrialFormat);
  record.put_text(trial->fault);
  record.put<uint8_t>(static_cast<uint8_t>(trial->access));
  record.put<uint32_t>(trial->verdicts.size());
  for (const KernelVerdict& verdict : trial->verdicts) {
    record.put_text(verdict.kernel);
    record.put<uint8_t>(verdict.has_same_bits ? 1 : 0);
    record.put<double>(verdict.speed_over_cpu);
  }
  write_cache_file(path, std::move(record).seal());
} catch (const Error&) {
  return;
}

GpuTrial run_trial(const VulkanGpu& gpu, const Cancellation& cancellation, const VulkanOpener& open) {
  GpuTrial trial{.access = gpu.best_access};
  std::unique_ptr<Backend> backend = open(gpu.number, trial.access, cancellation);
  while (!sees_host_memory(*backend)) {
    if (trial.access == HostAccess::kStagedCopies) return {"its copies change the bytes; update the driver"};
    trial.access = trial.access == HostAccess::kInPlace ? HostAccess::kDirectCopies : HostAccess::kStagedCopies;
    backend = open(gpu.number, trial.access, cancellation);
  }
  CpuBackend cpu(usable_cores(), cancellation);
  trial.verdicts = compare_kernels(*backend, cpu, gpu.is_software);
  if (!trial.verdicts.back().has_same_bits) {
    trial.fault = fmt::format("{} differs from the CPU's; update the driver ({}) and turn off any overclocking",
                              trial.verdicts.back().kernel, gpu.driver);
  }
  return trial;
}

}  // namespace

double GpuTrial::speed_over_cpu(std::string_view kernel) const {
  const auto verdict = std::ranges::find(verdicts, kernel, &KernelVerdict::kernel);
  return verdict != verdicts.end() ? verdict->speed_over_cpu : 0;
}

GpuTrial try_vulkan_gpu(const VulkanGpu& gpu, Recall recall, const Notice& notice, const Cancellation& cancellation,
                        const VulkanOpener& open) {
  if (!gpu.lack.empty()) return {fmt::format("it lacks {}; update the driver", gpu.lack)};
  const std::optional<GpuTrial> earlier = load_trial(gpu);
  if (earlier && (recall == Recall::kAnyResult || (recall == Recall::kOnlyAPass && earlier->fault.empty())))
    return *earlier;

  if (notice) notice(fmt::format("testing {} against the CPU, once for this driver", name_of(gpu)));
  // This stays if the driver ends the process, so that the next start leaves the GPU alone.
  keep_trial(gpu,
             GpuTrial{fmt::format("its last self-test never ended; try again with --device vulkan:{}", gpu.number)});
  try {
    GpuTrial trial = run_trial(gpu, cancellation, open);
    keep_trial(gpu, trial);
    return trial;
  } catch (const Error& error) {
    // It may only have been short of memory just now.
    keep_trial(gpu, std::nullopt);
    return {without_cpu_remedy(error.what())};
  } catch (...) {
    keep_trial(gpu, earlier);
    throw;
  }
}

std::string name_of(const VulkanGpu& gpu) { return fmt::format("Vulkan GPU {} ({})", gpu.number, gpu.name); }

}  // namespace millrace
