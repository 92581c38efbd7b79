#include "install/upgrade/checkout.h"

#include <cstdlib>

#include "base/error.h"
#include "install/upgrade/process.h"

namespace millrace {

CheckoutMove fast_forward(const std::filesystem::path& checkout, const Cancellation& cancellation) {
  // Set in a Git hook, for one, these would point every command at another repository.
  for (const char* name : {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}) ::unsetenv(name);
  const auto git = [&](ProgramCall call) {
    call.insert(call.begin(), {"git", "-C", checkout.native()});
    return call;
  };
  // A command that Ctrl-C ended has given no answer.
  const auto ask = [&](const ProgramCall& arguments) {
    std::optional<std::string> answer = first_line_of(git(arguments));
    cancellation.throw_if_requested();
    return answer;
  };
  const auto head = [&] { return ask({"rev-parse", "--short", "HEAD"}).value_or("no commit"); };
  const std::string where = quote_path(checkout);

  // Sources from an archive may lie inside some other repository.
  std::error_code ignored;
  if (!std::filesystem::exists(checkout / ".git", ignored)) {
    fail("{} is not a Git checkout; download newer sources and build them, or use git clone", where);
  }
  const std::optional<std::string> change = ask({"status", "--porcelain", "--untracked-files=no"});
  if (!change || ask({"rev-parse", "--show-prefix"}) != "") {
    fail("Git cannot read {}; run git status there to see why", where);
  }
  if (!change->empty()) fail("{} has uncommitted changes; commit them or git stash them, then upgrade again", where);
  const std::optional<std::string> branch = ask({"symbolic-ref", "--quiet", "--short", "HEAD"});
  if (!branch) fail("{} is on no branch; run git switch main there, then upgrade again", where);
  if (!ask({"config", fmt::format("branch.{}.merge", *branch)})) {
    fail("the branch {} of {} follows no other; run git switch main or git branch --set-upstream-to there",
         quote(*branch), where);
  }

  const bool fetched = run_program(git({"fetch"}));
  const std::optional<std::string> upstream = ask({"rev-parse", "--abbrev-ref", "@{upstream}"});
  if (!fetched || !upstream) fail("cannot fetch into {}; check the network, and git branch -vv there", where);
  const std::string from = head();
  if (ask({"merge-base", "--is-ancestor", "@{upstream}", "HEAD"})) return {from, from};
  if (!ask({"merge-base", "--is-ancestor", "HEAD", "@{upstream}"})) {
    fail("the branch {} of {} has diverged from {}; run git pull --rebase there, then upgrade again", quote(*branch),
         where, quote(*upstream));
  }
  // Stopped half way, this would leave changes that the next upgrade takes for the user's.
  if (!run_program(git({"merge", "--quiet", "--ff-only", "--no-overwrite-ignore", "@{upstream}"}), OnCtrlC::kFinish)) {
    fail("cannot fast-forward {}; mend what Git reports above, then upgrade again", where);
  }
  return {from, head()};
}

}  // namespace millrace
