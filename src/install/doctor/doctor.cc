#include "install/doctor/doctor.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "compute/cpu/cpu_backend.h"
#include "compute/cuda/search.h"
#include "compute/kernel_trial.h"
#include "engine/gpu_trials.h"
#include "engine/memory_plan.h"
#include "storage/drives/drive.h"

namespace millrace {

bool Findings::has_problem() const {
  return std::any_of(all_.begin(), all_.end(),
                     [](const Finding& each) { return each.status == Finding::Status::kProblem; });
}

void Findings::add(Finding::Status status, std::string subject, const std::string& line) {
  const size_t cut = status >= Finding::Status::kWarning ? line.rfind("; ") : std::string::npos;
  all_.push_back(
      {status, std::move(subject), line.substr(0, cut), cut == std::string::npos ? "" : line.substr(cut + 2)});
  if (on_finding_) on_finding_(all_.back());
}

bool Findings::attempt(const std::string& subject, const std::function<void()>& check) {
  try {
    check();
    return true;
  } catch (const Error& error) {
    problem(subject, error.what());
    return false;
  }
}

namespace {

void check_kernels(Backend& backend, Findings& findings) {
  findings.attempt("kernels", [&] {
    run_kernel_trial(backend);
    findings.ok("kernels", fmt::format("BF16, packed and MXFP4 products are right on the {}", backend.description()));
  });
}

void check_cuda(Findings& findings) {
  const GpuSearch search = find_gpu();
  for (const std::string& failure : search.failures) findings.problem("gpu", failure);
  if (!search.ordinal) {
    if (!search.failures.empty()) return;
    return findings.ok("gpu",
                       fmt::format("CUDA is not used, since {} (for an NVIDIA GPU, {})", search.reason, search.remedy));
  }
  const std::unique_ptr<Backend> gpu = make_cuda_backend(*search.ordinal, Cancellation::never());
  findings.ok("gpu",
              fmt::format("{}, with {} free", gpu->description(), format_bytes(gpu->link()->free_memory_bytes())));
  check_kernels(*gpu, findings);
}

std::string describe_pass(const VulkanGpu& gpu, const GpuTrial& trial) {
  constexpr const char* kAccesses[] = {"reads weights in place", "copies weights directly",
                                       "copies weights through a staging buffer"};
  const KernelVerdict& slowest = *std::ranges::min_element(trial.verdicts, {}, &KernelVerdict::speed_over_cpu);
  return fmt::format(
      "{} with {} gives the CPU's bits in all {} kernels, and {}. Its products run at {:.2g} times the CPU's speed in "
      "decoding and {:.2g} times in a prompt, and it lags most in {} ({:.2g} times){}",
      name_of(gpu), gpu.driver, trial.verdicts.size(), kAccesses[static_cast<size_t>(trial.access)],
      trial.speed_over_cpu(kDecodingKernel), trial.speed_over_cpu(kPromptKernel), slowest.kernel,
      slowest.speed_over_cpu,
      gpu.is_software     ? ". It is software, which auto never takes"
      : trial.is_faster() ? ""
                          : ". That is too slow for auto to take it");
}

// The CPU works without them, so a failure is only a warning, and not even that for software.
void check_vulkan(const Notice& notice, const Cancellation& cancellation, Findings& findings) {
  const VulkanSearch search = find_vulkan_gpus();
  if (search.gpus.empty())
    findings.ok("vulkan", fmt::format("it is not used, since {} (for an Apple, AMD or Intel GPU, {})", search.reason,
                                      search.remedy));
  for (const VulkanGpu& gpu : search.gpus) {
    const GpuTrial trial =
        try_vulkan_gpu(gpu, gpu.is_software ? Recall::kAnyResult : Recall::kNothing, notice, cancellation);
    if (trial.fault.empty()) {
      findings.ok("vulkan", describe_pass(gpu, trial));
    } else {
      findings.add(gpu.is_software ? Finding::Status::kOk : Finding::Status::kWarning, "vulkan",
                   fmt::format("{} is not used, since {}", name_of(gpu), trial.fault));
    }
  }
}

void check_memory(Findings& findings) {
  const MemoryBudgets budgets{find_host_budget(std::nullopt, {})};
  try {
    const ModelConfig release = released_config();
    const MemoryPlan plan = plan_memory(release, implied_catalogue(release), budgets);
    findings.ok("memory", fmt::format("{} can be used, and the released model needs {}",
                                      format_bytes(budgets.host_bytes), format_minimum(plan.minimum.host_bytes)));
  } catch (const Error& error) {
    findings.warn("memory", fmt::format("for the released model, {}", error.what()));
  }
}

}  // namespace

void check_runtime(const Notice& notice, const Cancellation& cancellation, Findings& findings) {
  CpuBackend cpu(usable_cores(), Cancellation::never());
  findings.ok("cpu", cpu.description());
  check_kernels(cpu, findings);
  findings.attempt("gpu", [&] { check_cuda(findings); });
  check_vulkan(notice, cancellation, findings);
  check_memory(findings);
  findings.ok("reads", fmt::format("drives are read with {}", make_drive(true)->method()));
}

}  // namespace millrace
