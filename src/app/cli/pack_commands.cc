// The commands that pack the trunk and the experts' scales.

#include <filesystem>
#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "app/cli/generation_options.h"
#include "app/cli/stats_report.h"
#include "app/terminal/console.h"
#include "install/packing/pack_trunk.h"
#include "install/placement/place.h"
#include "storage/reading/packed_model.h"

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

std::string describe(const TrunkPacking& packing, MatrixForm form) {
  std::string line =
      fmt::format("the trunk is {}{}: {} in place of {} ({:.1f}%)",
                  form == MatrixForm::kInt8 ? "rounded to int8" : "packed without loss",
                  packing.packs_written == 0 ? " already" : "", format_bytes(packing.stored_bytes),
                  format_bytes(packing.shipped_bytes), 100 * ratio(packing.stored_bytes, packing.shipped_bytes));
  if (packing.matrices_left_as_shipped > 0)
    line += fmt::format("; {} of {} matrices stay as shipped", packing.matrices_left_as_shipped, packing.matrices);
  return line + (form == MatrixForm::kInt8 ? "; it is inexact, and only --spine int8 uses it" : "");
}

class PackCommand final : public Command {
 public:
  // Without a form for the trunk, it packs the experts' scales alone.
  PackCommand(std::optional<MatrixForm> trunk_form, bool packs_scales)
      : request_{.form = trunk_form.value_or(MatrixForm::kPacked)},
        packs_trunk_(trunk_form.has_value()),
        packs_scales_(packs_scales) {}

  void declare(Options& options) override {
    declare_model_root(options, request_.model_root);
    options.flag("--undo", undo_, "Delete what this command made, which leaves the weights as released");
    options.flag("--json", json_, "Print the result as one JSON object");
  }

  int run() override {
    const InterruptScope interrupts;
    request_.progress = byte_progress;
    request_.notice = note_on_console;
    nlohmann::ordered_json result;
    if (packs_trunk_) result["trunk"] = undo_ ? remove_trunk() : convert_trunk();
    if (packs_scales_) result["experts"] = convert_scales();
    if (json_) console().print(json_line(result));
    return 0;
  }

 private:
  nlohmann::ordered_json convert_trunk() {
    const TrunkPacking packing = pack_trunk(request_, disk_, interruption());
    console().note(describe(packing, request_.form));
    nlohmann::ordered_json result = trunk_form_json(request_.form);
    result.update({{"shipped_bytes", packing.shipped_bytes},
                   {"stored_bytes", packing.stored_bytes},
                   {"matrices", packing.matrices},
                   {"matrices_left_as_shipped", packing.matrices_left_as_shipped},
                   {"packs", packing.packs},
                   {"packs_written", packing.packs_written}});
    return result;
  }

  // Null if the model is not placed.
  nlohmann::ordered_json convert_scales() {
    const PlaceRequest request{.model_root = request_.model_root, .progress = byte_progress, .notice = note_on_console};
    const std::optional<ScalePacking> packing =
        set_scale_form(request, undo_ ? ScaleForm::kPlain : ScaleForm::kPacked, disk_);
    if (!packing) {
      explain_unplaced();
      return nullptr;
    }
    console().note(describe(*packing, undo_));
    if (!packing->is_freed) console().note("a running model keeps the old copies; run this again once it has ended");
    return {{"shipped_bytes", packing->plain_expert_bytes}, {"stored_bytes", packing->stored_expert_bytes}};
  }

  void explain_unplaced() const {
    const std::string root = quote_path(request_.model_root);
    if (packs_trunk_) {
      if (!undo_) console().note("expert scales are packed only on placed drives; run this again after millrace place");
    } else if (undo_) {
      console().note(fmt::format("{} is not placed, so its expert scales are as released", root));
    } else {
      fail("{} is not placed, and shards are never rewritten; run millrace place first, on one drive or more", root);
    }
  }

  nlohmann::ordered_json remove_trunk() {
    const uint64_t freed_bytes = remove_packs(request_, disk_);
    console().note(
        freed_bytes > 0
            ? fmt::format("the {} trunk is deleted, which frees {}", name_of(request_.form), format_bytes(freed_bytes))
            : fmt::format("{} has no {} trunk", quote_path(request_.model_root), name_of(request_.form)));
    return {{"freed_bytes", freed_bytes}};
  }

  PackRequest request_;
  DiskAccess disk_;
  bool packs_trunk_;
  bool packs_scales_;
  bool undo_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_pack_command() { return std::make_unique<PackCommand>(MatrixForm::kPacked, true); }
std::unique_ptr<Command> make_pack_spine_command() { return std::make_unique<PackCommand>(MatrixForm::kPacked, false); }
std::unique_ptr<Command> make_scales_command() { return std::make_unique<PackCommand>(std::nullopt, true); }
std::unique_ptr<Command> make_int8_command() { return std::make_unique<PackCommand>(MatrixForm::kInt8, false); }

}  // namespace millrace
