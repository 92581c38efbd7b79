// What `millrace plan` finds out: how a model would divide a machine's memory, and how fast it would run there.
#pragma once

#include "engine/engine.h"
#include "measure/outlook.h"

namespace millrace {

struct ForecastRequest {
  // Budgets that this machine cannot give describe another machine.
  EngineOptions engine;
  const NamedMachine* machine = nullptr;  // In place of this one, which is then not looked at.
  bool has_default_root = false;          // If nothing is installed there, the forecast is for the released model.
  bool assumes_packs = false;             // For a model that is installed without packs.
  bool has_shared_memory = false;         // Plan for a GPU that reads weights in the host's memory.
  std::optional<size_t> positions;        // Of the context.
  // A batch to predict as well. If it has no tokens of prompts, each is as long as the context.
  std::optional<BatchShape> batch;
  size_t hosts = 1;  // All like this one. With the engine's network, they are those that answer.
  double network_bytes_per_second = kUsualNetworkBytesPerSecond;
  Ceilings given;  // 0 where the rate is to be measured.

  Notice announce;  // Told of each step that takes a while.
  ByteProgress checking_progress;
};

// A ceiling, and where its figure is from: "given", "measured", "maker" or "assumed".
struct SourcedCeiling {
  std::string name;
  double per_second = 0;
  std::string source;
};

struct GroupForecast {
  GroupShape shape;
  std::vector<std::string> names;  // Empty for hosts that are only described.
  Prediction prediction;
};

struct Forecast {
  std::optional<std::filesystem::path> model_root;  // None for the released model, planned without its files.
  MatrixForm trunk_form = MatrixForm::kShipped;
  size_t positions = 0;
  MemoryPlan plan;
  std::vector<SourcedCeiling> ceilings;
  Prediction prediction;
  std::optional<BatchPrediction> batch;
  ModelFamily family = ModelFamily::kK3;
  std::optional<uint64_t> screenshot_bytes;  // While one of 1920 x 1080 is taken in. None without a tower.
  std::optional<GroupForecast> group;
  Prediction with_another_host;  // Like this one.
  const NamedMachine* machine = nullptr;
  bool is_elsewhere = false;                // The budgets or the GPU are not what this machine has.
  Outlook outlook;                          // Of one host.
  std::optional<uint64_t> free_disk_bytes;  // Where the model would go, if it is not installed.
};

Forecast make_forecast(const ForecastRequest& request, const Cancellation& cancellation);

}  // namespace millrace
