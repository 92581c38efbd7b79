#include "app/cli/scales_command.h"

#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "app/cli/stats_report.h"
#include "install/placement/place.h"

namespace millrace {
namespace {

std::string describe(const ScalePacking& packing, bool undo) {
  const std::string stored = format_bytes(packing.stored_expert_bytes);
  if (undo) return fmt::format("expert scales are as released; the experts take {}", stored);
  if (packing.stored_expert_bytes == packing.plain_expert_bytes) {
    return fmt::format("expert scales are left as they are, since packing would save nothing of {}", stored);
  }
  return fmt::format("expert scales are packed; the experts take {} in place of {}, {:.2f}% less", stored,
                     format_bytes(packing.plain_expert_bytes),
                     100 * (1 - ratio(packing.stored_expert_bytes, packing.plain_expert_bytes)));
}

class ScalesCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_model_root(options, model_root_);
    options.flag("--undo", undo_, "Store the scales as released again");
    options.flag("--json", json_, "Print the result as one JSON object");
  }

  int run() override {
    const InterruptScope interrupts;
    const nlohmann::ordered_json experts = pack_scales_and_report(model_root_, undo_);
    if (experts.is_null()) {
      const std::string root = quote_path(model_root_);
      if (!undo_)
        fail("{} is not placed, and shards are never rewritten; run millrace place first, on one drive or more", root);
      console().note(fmt::format("{} is not placed, so its expert scales are as released", root));
    }
    if (json_) console().print(json_line({{"experts", experts}}));
    return 0;
  }

 private:
  std::filesystem::path model_root_;
  bool undo_ = false;
  bool json_ = false;
};

}  // namespace

nlohmann::ordered_json pack_scales_and_report(const std::filesystem::path& model_root, bool undo) {
  const PlaceRequest request{.model_root = model_root, .progress = byte_progress, .notice = note_on_console};
  DiskAccess disk;
  const std::optional<ScalePacking> packing =
      set_scale_form(request, undo ? ScaleForm::kPlain : ScaleForm::kPacked, disk);
  if (!packing) return nullptr;
  console().note(describe(*packing, undo));
  if (!packing->is_freed) console().note("a running model keeps the old copies; run this again once it has ended");
  return {{"shipped_bytes", packing->plain_expert_bytes}, {"stored_bytes", packing->stored_expert_bytes}};
}

std::unique_ptr<Command> make_scales_command() { return std::make_unique<ScalesCommand>(); }

}  // namespace millrace
