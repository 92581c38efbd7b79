#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/generation_options.h"
#include "app/cli/interrupt.h"
#include "install/placement/place.h"

namespace millrace {
namespace {

class IndexCommand final : public Command {
 public:
  void declare(Options& options) override { declare_model_root(options, model_root_); }

  int run() override {
    const InterruptScope interrupts;
    DiskAccess disk;
    const uint64_t read_bytes = index_shards(model_root_, disk, byte_progress("indexing"), note_on_console);
    console().note(read_bytes > 0 ? fmt::format("indexed {}; reads of {} are checked against its table from now on",
                                                format_bytes(read_bytes), quote_path(model_root_))
                                  : fmt::format("{} has all its checksums already", quote_path(model_root_)));
    return 0;
  }

 private:
  std::filesystem::path model_root_;
};

}  // namespace

std::unique_ptr<Command> make_index_command() { return std::make_unique<IndexCommand>(); }

}  // namespace millrace
