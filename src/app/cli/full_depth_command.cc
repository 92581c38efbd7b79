#include "app/cli/full_depth_command.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "app/cli/console.h"
#include "app/cli/full_depth_report.h"
#include "app/cli/interrupt.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxWarmUpTokens = 100'000;

std::string case_names() {
  std::vector<std::string> names;
  for (const FullDepthCase& settings : full_depth_cases()) names.push_back(settings.name);
  return fmt::format("{}", fmt::join(names, ", "));
}

FullDepthCase case_named(std::string_view name) {
  for (const FullDepthCase& settings : full_depth_cases()) {
    if (settings.name == name) return settings;
  }
  fail("{} is not one of {}", quote(name), case_names());
}

// The memory that the stand-in may take beside the largest budget.
uint64_t room_beside(std::span<const FullDepthCase> cases) {
  const uint64_t available_bytes = available_memory_bytes();
  uint64_t room_bytes = available_bytes;
  for (const FullDepthCase& settings : cases) {
    const uint64_t budget_bytes = settings.memory_bytes.value_or(0);
    if (budget_bytes > available_bytes) {
      fail("case {} takes {} of memory and {} is available; give a smaller --memory, or choose other cases with --case",
           quote(settings.name), format_bytes(budget_bytes), format_bytes(available_bytes));
    }
    room_bytes = std::min(room_bytes, available_bytes - budget_bytes);
  }
  return room_bytes;
}

}  // namespace

void FullDepthCommand::declare(Options& options) {
  options.flag("--full-depth", is_chosen_, "Time a synthetic stand-in of the released model's size; it needs no files");
  options.option(
      "--case", "NAMES", fmt::format("With --full-depth: {} (default: the first six)", case_names()),
      [this](const std::string& list) {
        for (const std::string_view name : split_list(list)) cases_.push_back(case_named(name));
      },
      Options::Count::kRepeated);
  options.whole("--warm-up", warm_up_tokens_, 0, kMaxWarmUpTokens, "With --full-depth: tokens to decode before timing");
  options.option("--pool", "SIZE", "With --full-depth: distinct bytes behind the experts (default: 32GB)",
                 [this](const std::string& size) { pool_bytes_ = parse_bytes(size); });
  options.text("--config-from", "DIR", config_root_,
               "With --full-depth: take all sizes from this folder's config.json");
}

void FullDepthCommand::check() const {
  for (const auto& [name, given] : {std::pair("--case", !cases_.empty()),
                                    {"--warm-up", warm_up_tokens_.has_value()},
                                    {"--pool", pool_bytes_.has_value()},
                                    {"--config-from", config_root_.has_value()}}) {
    if (given && !is_chosen_) fail("{} needs --full-depth", name);
  }
}

FullDepthCase FullDepthCommand::adjusted(FullDepthCase settings, const Shared& shared) const {
  const EngineOptions& engine = shared.engine;
  if (engine.memory_bytes) settings.memory_bytes = engine.memory_bytes;
  if (engine.gpu_memory_bytes) settings.gpu_memory_bytes = engine.gpu_memory_bytes;
  if (engine.streaming.cache_bytes) settings.cache_bytes = engine.streaming.cache_bytes;
  if (!shared.drive_bytes_per_second.empty()) settings.drive_bytes_per_second = shared.drive_bytes_per_second;
  settings.prompt_tokens = shared.prompt_tokens.value_or(settings.prompt_tokens);
  if (!settings.times_prompt()) {
    settings.decode_tokens = shared.decode_tokens.value_or(settings.decode_tokens);
    settings.warm_up_tokens = warm_up_tokens_.value_or(settings.warm_up_tokens);
  }
  return settings;
}

void FullDepthCommand::run(const Shared& shared, bool json) const {
  StandInOptions stand_in{.config = config_root_ ? read_config(*config_root_) : released_config(),
                          .form = shared.engine.trunk_matrices,
                          .pool_bytes = pool_bytes_.value_or(kDefaultPoolBytes),
                          .seed = shared.seed};
  std::vector<FullDepthCase> cases = cases_.empty() ? full_depth_cases() : cases_;
  if (cases_.empty()) std::erase_if(cases, [](const FullDepthCase& settings) { return !settings.is_usual; });
  for (FullDepthCase& settings : cases) {
    settings = adjusted(settings, shared);
    check_tokens(
        stand_in.config, {},
        settings.context_positions + settings.prompt_tokens + settings.warm_up_tokens + settings.decode_tokens);
  }
  stand_in.room_bytes = room_beside(cases);

  FullDepthBenchmark benchmark(shared.engine, stand_in, interruption(),
                               {[](const std::string& line) { console().show_status(line); }, byte_progress});
  if (!json) console().print(full_depth_heading(benchmark));
  std::optional<std::string> inexact_case;
  for (const FullDepthCase& settings : cases) {
    const FullDepthResult result = benchmark.run(settings);
    console().print(json ? full_depth_json(benchmark, result) : full_depth_text(result));
    if (!result.logits_agree && !inexact_case) inexact_case = settings.name;
  }
  if (inexact_case) {
    fail("case {} gave other logits for the same tokens, so its figures do not count; check the memory, or report this",
         quote(*inexact_case));
  }
}

}  // namespace millrace
