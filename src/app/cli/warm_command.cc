#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "install/setup/setup.h"
#include "install/setup/warming.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxCount = std::numeric_limits<uint32_t>::max();

class WarmCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_model_root(options, model_root_);
    options.option(
        "--trace", "FILE", "Routes from run --router-trace (repeatable; default: the saved usage counts)",
        [this](const std::string& path) { traces_.emplace_back(path); }, Options::Count::kRepeated);
    options.whole("--show", shown_, 0, kMaxCount, "List this many of the most used missing experts (default: 20)");
    options.whole("--fetch", fetched_, 0, kMaxCount, "Download this many of them (default: none)");
    options.whole("--workers", workers_, 1, kMaxDownloadWorkers, "Experts to download at once (default: 8)");
    declare_disk_cache(options, downloads_.disk_cache_bytes);
  }

  int run() override {
    const InterruptScope interrupts;
    const Notice note = note_on_console;
    const StoredModel model = open_stored_model(
        model_root_, {.trunk_matrices = MatrixForm::kShipped, .purpose = OpenFor::kLook, .downloads = downloads_});
    UsageCounts counts(model.config);
    if (traces_.empty())
      counts = load_usage_counts(default_usage_path(model.config, model.catalogue), model.config, note);
    for (const std::filesystem::path& trace : traces_) count_trace(trace, counts);
    const std::vector<RankedExpert> ranked =
        model.downloads ? rank_missing_experts(*model.downloads, counts) : std::vector<RankedExpert>();
    if (ranked.empty()) {
      note(!model.downloads ? "every expert is on disk" : "every expert that is known to have been used is on disk");
      return 0;
    }
    print_ranking(ranked, expert_layout(model.config.moe).size_bytes);

    const size_t wanted = std::min(fetched_, ranked.size());
    const size_t count = std::min(wanted, model.downloads->fetcher().kept().room_in_experts());
    if (count < wanted)
      note(fmt::format("the disk cache has room for {} more; raise --disk-cache or free some space", count));
    if (count == 0) return 0;
    Background background(workers_, note, interruption());
    fetch_experts(model, std::span(ranked).first(count), background, byte_progress("downloading"));
    note(fmt::format("fetched {} experts", count));
    return 0;
  }

 private:
  void print_ranking(std::span<const RankedExpert> ranked, uint64_t expert_bytes) const {
    console().note(
        fmt::format("{} used experts are not on disk: {}", ranked.size(), format_bytes(ranked.size() * expert_bytes)));
    if (shown_ == 0) return;
    std::string table = "layer  expert  uses\n";
    for (const RankedExpert& entry : ranked.first(std::min(shown_, ranked.size()))) {
      table += fmt::format("{:5}  {:6}  {:4}\n", entry.id.layer, entry.id.expert, entry.uses);
    }
    console().print(table);
  }

  std::filesystem::path model_root_;
  std::vector<std::filesystem::path> traces_;
  size_t shown_ = 20;
  size_t fetched_ = 0;
  size_t workers_ = 8;
  DownloadOptions downloads_;
};

}  // namespace

std::unique_ptr<Command> make_warm_command() { return std::make_unique<WarmCommand>(); }

}  // namespace millrace
