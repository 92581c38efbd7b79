#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <new>

#include "app/cli/commands.h"
#include "app/terminal/console.h"
#include "base/cancellation.h"

namespace {

// If a standard stream is closed, a file opened later would take its number and get the text meant for it. So /dev/null
// takes the number, opened in the wrong direction so that using the stream still fails.
void occupy_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

// Every shard of every mirror stays open, which passes the usual soft limits. macOS refuses much more than this.
void allow_many_open_files() {
  constexpr rlim_t kOpenFiles = 10240;
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kOpenFiles));
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

int main(int argc, char** argv) {
  using namespace millrace;
  occupy_closed_streams();
  allow_many_open_files();
  // A file size limit or a closed pipe should be a failed write with a message, as a full disk is.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    std::span<const CommandEntry> all_commands;
    const std::array commands = {
        CommandEntry{"run", "Continue a prompt", make_run_command()},
        CommandEntry{"chat", "Hold a conversation", make_chat_command()},
        CommandEntry{"serve", "Serve the OpenAI and Anthropic APIs, and a web page", make_serve_command()},
        CommandEntry{"batch", "Answer a file of requests, many at a time", make_batch_command()},
        CommandEntry{"stored", "List or delete stored conversations, responses and batches", make_stored_command()},
        CommandEntry{"plan", "Show how memory would be divided, and the speed to expect", make_plan_command()},
        CommandEntry{"setup", "Download the model, whole or to be streamed", make_setup_command()},
        CommandEntry{"doctor", "Check the machine and the installation, and say how to mend them",
                     make_doctor_command()},
        CommandEntry{"place", "Stripe the weights over several drives", make_place_command()},
        CommandEntry{"pack", "Shrink the trunk and placed experts' scales, without loss", make_pack_command()},
        CommandEntry{"storage", "List all that Millrace keeps on your drives", make_storage_command()},
        CommandEntry{"remove", "Delete an installation from every drive", make_remove_command()},
        CommandEntry{"drives", "Measure drives, alone and together", make_drives_command()},
        CommandEntry{"benchmark", "Measure prompt and decode speed against the floor", make_benchmark_command()},
        CommandEntry{"upgrade", "Fast-forward this program's checkout and rebuild it", make_upgrade_command()},
        CommandEntry{"completions", "Print a completion script for a shell", make_completions_command(all_commands)},
        // Few users need the rest, so --help lists them last.
        CommandEntry{"index", "Record checksums, so that reads of the shards are checked", make_index_command()},
        CommandEntry{"warm-expert-cache", "Rank the experts that are not on disk, and fetch the most used",
                     make_warm_command()},
        CommandEntry{"tokenize", "Turn standard input into token ids", make_tokenize_command()},
        CommandEntry{"synth", "Write a checkpoint of random weights", make_synth_command()},
        CommandEntry{"setup-dspark", "Download the DSpark drafter", make_dspark_setup_command()},
        CommandEntry{"setup-qwen", "Download the Qwen3 drafters", make_qwen_setup_command()},
        CommandEntry{"pack-spine", "Pack the trunk alone", make_pack_spine_command()},
        CommandEntry{"convert-experts-scale4", "Pack the scales of placed experts, without loss",
                     make_scales_command()},
        CommandEntry{"convert-spine-int8", "Make the inexact trunk that --spine int8 uses", make_int8_command()},
    };
    all_commands = commands;
    return run_command_line(argc, argv, commands);
  } catch (const Cancelled&) {
    console().note("interrupted");
    return kExitInterrupted;
  } catch (const std::exception& error) {
    console().error(describe_shortage(error).value_or(error.what()));
  }
  return kExitFailure;
}
