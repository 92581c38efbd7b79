#include "app/cli/commands.h"
#include "app/cli/console.h"
#include "app/cli/interrupt.h"
#include "base/platform.h"
#include "base/system.h"
#include "install/upgrade/upgrade.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxJobs = 1024;

class UpgradeCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.whole("--jobs", jobs_, 1, kMaxJobs, "Compilers that run at once (default: one for each core)");
  }

  int run() override {
    const std::filesystem::path program = platform::program_path();
    if (program.empty()) fail("cannot find this program's file; in its checkout, run git pull and scripts/build");
    const InterruptScope interrupts(LongWork::Output::kFromChildren);
    upgrade(program, jobs_ > 0 ? jobs_ : usable_cores(), interruption(), note_on_console);
    return 0;
  }

 private:
  size_t jobs_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_upgrade_command() { return std::make_unique<UpgradeCommand>(); }

}  // namespace millrace
