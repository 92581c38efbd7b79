#include "install/doctor/doctor.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "compute/cpu/cpu_backend.h"
#include "compute/cuda/gpu.h"
#include "compute/kernel_trial.h"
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

void check_gpu(Findings& findings) {
  const GpuSearch search = find_gpu();
  for (const std::string& failure : search.failures) findings.problem("gpu", failure);
  if (!search.ordinal) {
    if (!search.failures.empty()) return;
    return findings.ok("gpu", fmt::format("none is used, since {} (for a GPU, {})", search.reason, search.remedy));
  }
  const std::unique_ptr<Backend> gpu = make_cuda_backend(*search.ordinal, Cancellation::never());
  findings.ok("gpu",
              fmt::format("{}, with {} free", gpu->description(), format_bytes(gpu->link()->free_memory_bytes())));
  check_kernels(*gpu, findings);
}

void check_memory(Findings& findings) {
  const MemoryBudgets budgets = find_budgets(std::nullopt, std::nullopt, nullptr, {});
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

void check_runtime(Findings& findings) {
  CpuBackend cpu(usable_cores(), Cancellation::never());
  findings.ok("cpu", cpu.description());
  check_kernels(cpu, findings);
  findings.attempt("gpu", [&] { check_gpu(findings); });
  check_memory(findings);
  findings.ok("reads", fmt::format("drives are read with {}", make_drive(true)->method()));
}

}  // namespace millrace
