#pragma once

#include <optional>

#include "engine/drafts/dense_layers.h"
#include "engine/drafts/drafter.h"
#include "engine/drafts/dspark.h"
#include "engine/drafts/qwen_model.h"
#include "engine/memory_plan.h"
#include "model/model.h"
#include "storage/checkpoint/model_folder.h"

// Which drafters an engine loads.
namespace millrace {

enum class DraftMode : uint8_t { kOff, kAuto, kCopy, kDspark, kQwen, kGrammar };

DraftMode parse_draft_mode(std::string_view name);

// The chance that a draft is right if those before it were. It gives the mean of DSpark's published lengths.
inline constexpr double kUsualDsparkChance = 0.7;

struct DraftOptions {
  DraftMode mode = DraftMode::kOff;
  bool has_raw_text = true;  // Without any, Qwen has no use.
  ByteProgress progress;
  // For a benchmark: the weights of a dspark_config_for() the model, in place of the installed drafter.
  TensorReader synthetic_dspark;
  bool others_have_missing_experts = false;  // Other hosts, so that no draft causes a download.
};

struct DraftPlan {
  std::filesystem::path model_root;
  size_t most_tokens = 0;  // Of one pass's drafts.
  bool copies = false;
  std::optional<DsparkConfig> dspark;
  TensorReader synthetic_dspark;
  std::vector<std::pair<DraftModel, QwenConfig>> qwens;
};

// Makes room in `plan` for the drafters that are installed, fit and, in auto, gain more than the trunk or cache that
// they displace. Whatever is wrong with one is a notice.
DraftPlan add_drafts_to(MemoryPlan& plan, const StoredModel& model, const std::filesystem::path& model_root,
                        const DraftOptions& options, const Notice& notice);

std::vector<std::unique_ptr<Drafter>> load_drafters(const DraftPlan& plan, Model& model, Backend& backend,
                                                    const Cancellation& cancellation, const Notice& notice,
                                                    const ByteProgress& progress);

}  // namespace millrace
