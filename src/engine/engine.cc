#include "engine/engine.h"

#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/system.h"

namespace millrace {
namespace {

std::unique_ptr<Backend> make_backend(const EngineOptions& options, const Cancellation& cancellation) {
  if (options.device == "cuda" || options.device.starts_with("cuda:")) {
    fail("this build has no CUDA backend for --device {}; use --device cpu", quote(options.device));
  }
  if (options.device != "auto" && options.device != "cpu")
    fail("unknown device {}; use auto or cpu", quote(options.device));
  return std::make_unique<CpuBackend>(options.threads > 0 ? options.threads : usable_cores(), cancellation);
}

}  // namespace

Engine::Engine(const EngineOptions& options, const Cancellation& cancellation, const ByteProgress& progress)
    : options_(options),
      backend_(make_backend(options, cancellation)),
      config_(read_config(options.model_root)),
      catalogue_(read_catalogue(options.model_root, config_)),
      plan_(plan_memory(config_, catalogue_, available_memory_bytes())),
      map_(options.model_root, catalogue_),
      scheduler_(map_, make_drives(map_), cancellation),
      experts_(scheduler_, catalogue_, expert_layout(config_.moe).size_bytes, plan_.expert_buffers),
      model_(config_, catalogue_, scheduler_, experts_, *backend_, progress) {}

std::string Engine::description() const {
  return fmt::format("{} layers on {}; trunk {} in memory; experts streamed by {}{}", config_.layers(),
                     backend_->description(), format_bytes(plan_.trunk_bytes), scheduler_.method(0),
                     map_.drives()[0].bypasses_cache ? "" : " (no direct I/O here)");
}

size_t Engine::rows_per_pass(size_t positions) const {
  const size_t rows = plan_.rows_per_pass(positions);
  return options_.pass_rows > 0 ? std::min(rows, options_.pass_rows) : rows;
}

}  // namespace millrace
