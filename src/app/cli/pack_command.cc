#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "app/cli/scales_command.h"
#include "app/cli/stats_report.h"
#include "install/packing/pack_trunk.h"
#include "storage/reading/packed_model.h"

namespace millrace {
namespace {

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
  PackCommand(MatrixForm form, bool packs_scales) : request_{.form = form}, packs_scales_(packs_scales) {}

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
    result["trunk"] = undo_ ? remove_trunk() : convert_trunk();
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

  nlohmann::ordered_json convert_scales() const {
    nlohmann::ordered_json experts = pack_scales_and_report(request_.model_root, undo_);
    if (experts.is_null() && !undo_) {
      console().note("expert scales are packed only on placed drives; run this again after millrace place");
    }
    return experts;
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
  bool packs_scales_;
  bool undo_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_pack_command() { return std::make_unique<PackCommand>(MatrixForm::kPacked, true); }
std::unique_ptr<Command> make_pack_spine_command() { return std::make_unique<PackCommand>(MatrixForm::kPacked, false); }
std::unique_ptr<Command> make_int8_command() { return std::make_unique<PackCommand>(MatrixForm::kInt8, false); }

}  // namespace millrace
