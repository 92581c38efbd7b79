#include "app/cli/group_session.h"

#include <unistd.h>

#include "app/terminal/console.h"
#include "engine/helper.h"
#include "engine/prefixes/identity.h"
#include "install/doctor/group_checks.h"
#include "measure/drive_rate.h"
#include "measure/prediction.h"

namespace millrace {
namespace {

std::string own_host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool is_bound_to_one_core() {
  return usable_cores() == 1 && ::sysconf(_SC_NPROCESSORS_ONLN) > 1 && control_group_cores() != 1U;
}

}  // namespace

void GroupCommand::declare_host_seconds(Options& options) {
  options.real("--host-seconds", silence_seconds_, 1, 86400,
               "Under mpirun, how long a host may be silent before the job ends (default: 30)");
}

double GroupCommand::measure_drives(uint64_t expert_bytes) {
  const std::filesystem::path& root = engine_options().model_root;
  double rate = 0;
  try {
    rate = measure_model_drives(
        open_stored_model(root, {.trunk_matrices = MatrixForm::kShipped, .purpose = OpenFor::kLook}), interruption());
  } catch (const Error&) {
    // It has a share, or nothing yet.
  }
  if (rate > 0) return rate;
  const auto sample_bytes = std::optional(std::max(expert_bytes, kMinSampleFileBytes));
  return measure_drive_rate(nearest_existing(root), interruption(),
                            expert_bytes < kDefaultSampleBytes ? sample_bytes : std::nullopt);
}

int GroupCommand::run() {
  std::unique_ptr<Transport> transport = open_mpi_transport();
  if (!transport) return lead();
  const std::string release = fmt::format("{}, from sources {}", program_version(), digest_of_sources().substr(0, 12));
  Network network(std::move(transport),
                  {own_host_name(), release, silence_seconds_, [](const std::string& line) { console().error(line); }});
  const std::string own_name = network.describe(network.rank());
  if (is_bound_to_one_core()) console().note(own_name + " is bound to one core; give mpirun --bind-to none");
  network.greet();

  EngineOptions& engine = engine_options();
  engine.network = &network;
  const uint64_t local_ranks = parse_whole(environment_variable("OMPI_COMM_WORLD_LOCAL_SIZE").value_or("")).value_or(1);
  if (local_ranks > 1 && !engine.memory_bytes) engine.memory_bytes = find_host_budget({}, {}) / local_ranks;
  const WakeLock awake = stay_awake();  // Also while idle, since a host that sleeps ends the job.
  on_joining();
  if (network.rank() == 0) return lead();

  engine.notice = [&own_name](const std::string& line) { console().note(own_name + ": " + line); };
  const auto diagnose = [&](Received& question) {
    return diagnose_helper(question,
                           {.model_root = engine.model_root, .mirrors = engine.mirrors, .notice = engine.notice},
                           network.ended());
  };
  help_first_host(engine, {[this](uint64_t size_bytes) { return measure_drives(size_bytes); }, diagnose});
  return 0;
}

}  // namespace millrace
