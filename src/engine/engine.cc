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
      stored_(open_stored_model(options.model_root)),
      plan_(plan_memory(stored_.config, stored_.catalogue, available_memory_bytes())),
      scheduler_(*stored_.map, make_drives(*stored_.map), cancellation),
      experts_(scheduler_, stored_.catalogue, expert_layout(stored_.config.moe).size_bytes, plan_.expert_buffers),
      model_(stored_.config, stored_.catalogue, scheduler_, experts_, *backend_, progress) {}

std::string Engine::description() const {
  return fmt::format("{} layers on {}; trunk {} in memory; experts streamed by {}{}", stored_.config.layers(),
                     backend_->description(), format_bytes(plan_.trunk_bytes), scheduler_.method(0),
                     stored_.map->drives()[0].bypasses_cache ? "" : " (no direct I/O here)");
}

size_t Engine::rows_per_pass(size_t positions) const {
  const size_t rows = plan_.rows_per_pass(positions);
  return options_.pass_rows > 0 ? std::min(rows, options_.pass_rows) : rows;
}

}  // namespace millrace
