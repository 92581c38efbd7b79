#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/scheduler.h"
#include "engine/text/tokenizer.h"
#include "measure/floor.h"

namespace millrace {

// One way to read the weights. Arms take turns, so that other work on the machine slows them all alike.
struct BenchmarkArm {
  std::string name;
  StreamingOptions streaming;
  // The rest is for emulated drives.
  size_t drives = 0;  // Use only the first so many; 0 is all.
  size_t copies = 1;
  // This drive falls to a quarter of its rate halfway through decoding, and only the second half is reported.
  std::optional<size_t> slowed_drive;
};

// What a benchmark must generate before anything is timed. It means what it does to `run`.
struct ExpectedOutput {
  std::optional<std::string> text;
  std::optional<std::vector<TokenId>> ids;
  // From use_text_of().
  std::shared_ptr<const Tokenizer> tokenizer;
  bool is_chat = false;

  bool is_given() const { return text || ids; }
};

struct BenchmarkOptions {
  size_t prompt_tokens = 128;
  size_t decode_tokens = 16;
  size_t repetitions = 3;
  uint64_t seed = 0;
  bool generated_routes = false;
  std::vector<double> emulated_bytes_per_second;  // Empty for the real drives.
  // Emulated rates are multiplied by this, and their latency divided. Without one, each phase gets the scale at which
  // the floor's read term, over all the drives, is kAutoReadToCompute times its compute term.
  std::optional<double> scale = 1;
  std::vector<BenchmarkArm> arms;
  std::vector<TokenId> prompt;  // Empty for a random one. Otherwise `prompt_tokens` is its length.
  ExpectedOutput expected;
  std::optional<double> emulated_network_bytes_per_second;
};

// Encodes the prompt, if there is one, and loads the tokenizer for the expected text. It needs no engine, so a mistake
// is reported before the model loads.
void use_text_of(const std::filesystem::path& model_root, const std::optional<std::string>& prompt, bool is_chat,
                 BenchmarkOptions& options);

inline constexpr double kAutoReadToCompute = 4;
inline constexpr double kEmulatedLatencySeconds = 100e-6;

struct PhaseResult {
  PhaseStats stats;  // Of the median repetition.
  std::vector<double> seconds;
  double scale = 1;
  double drive_bytes_per_second = 0;  // Summed.
  Floor floor;

  double share_of_floor() const { return ratio(floor.seconds(), stats.seconds); }
  double useful_bytes_per_second() const {
    return ratio(stats.reads.expert_bytes_read + stats.reads.trunk_bytes_read, stats.seconds);
  }
};

struct ArmResult {
  std::vector<DriveInfo> drives;
  PhaseResult prompt;
  PhaseResult decode;
};

struct BenchmarkResult {
  std::string engine;  // Its description.
  bool has_random_weights = false;
  bool reads_are_checked = false;
  MatrixForm trunk_form = MatrixForm::kShipped;
  Ceilings ceilings;  // Of this machine, and of its real drives unless others are emulated.
  std::vector<ArmResult> arms;
  std::vector<TokenId> ids;  // What every run decoded.
};

struct BenchmarkProgress {
  std::function<void(const std::string& activity, double share_done)> step;
  ByteProgress checksums;
};

// Every arm must give the same logits as plain reads of the real drives, in a short trial before it is timed and in
// every timed run. One that does not is an Error.
BenchmarkResult run_benchmark(Engine& engine, const BenchmarkOptions& options, const BenchmarkProgress& progress);

}  // namespace millrace
