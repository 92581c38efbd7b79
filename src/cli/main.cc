#include <array>
#include <csignal>
#include <new>

#include "base/cancellation.h"
#include "cli/commands.h"
#include "cli/console.h"

int main(int argc, char** argv) {
  using namespace millrace;
  // A file size limit should be a failed write with a message, as a full disk is.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    const std::array commands = {
        CommandEntry{"run", "Continue a prompt", make_run_command()},
        CommandEntry{"chat", "Hold a conversation", make_chat_command()},
        CommandEntry{"tokenize", "Turn standard input into token ids", make_tokenize_command()},
        CommandEntry{"synth", "Write a checkpoint of random weights", make_synth_command()},
    };
    return run_command_line(argc, argv, commands);
  } catch (const Cancelled&) {
    console().note("interrupted");
    return kExitInterrupted;
  } catch (const std::bad_alloc&) {
    console().error("out of memory; close other programs");
  } catch (const std::exception& error) {
    console().error(error.what());
  }
  return kExitFailure;
}
