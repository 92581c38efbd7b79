// Decoding and a prompt on a real disk, with no cache or read-ahead to hide the reads.
#include "base/error.h"
#include "base/system.h"
#include "benchmarks.h"
#include "measure/benchmark.h"

namespace millrace {

void report_slice(const std::filesystem::path& slice) {
  const StreamingOptions plain{.cache_bytes = 0, .read_ahead = 0};
  Engine engine({.model_root = slice, .threads = usable_cores(), .streaming = plain});
  const BenchmarkResult result =
      run_benchmark(engine, {.prompt_tokens = 128, .decode_tokens = 12, .arms = {{"plain", plain}}}, {});
  const Ceilings& ceilings = result.ceilings;
  fmt::print(
      "Random checkpoint, {}; no cache or read-ahead; the median of 3 runs\n  Ceilings: disk {}, memory {}, {:.0f} "
      "GFLOP/s\n",
      engine.compute_description(), format_rate(ceilings.read_bytes_per_second),
      format_rate(ceilings.memory_bytes_per_second), ceilings.operations_per_second / 1e9);

  const PhaseResult& decode = result.arms[0].decode;
  const size_t tokens = decode.stats.rows;
  fmt::print("  Decode: {:.3f} s a token (reads {:.3f} s, compute {:.3f} s)\n", ratio(decode.stats.seconds, tokens),
             ratio(decode.floor.read_seconds, tokens), ratio(decode.floor.compute_seconds(), tokens));
  print_ratio((decode.floor.read_seconds + decode.floor.compute_seconds()) / decode.stats.seconds,
              "the speed of reads plus compute");

  const PhaseResult& prompt = result.arms[0].prompt;
  const ReadCounters& reads = prompt.stats.reads;
  const uint64_t needed_bytes = reads.experts_needed * expert_layout(engine.config().moe).size_bytes;
  fmt::print(
      "  A {}-token prompt: {:.1f} s (reads {:.1f} s, compute {:.1f} s); the drive read {:.3f} times the bytes of the "
      "{} experts needed\n",
      prompt.stats.rows, prompt.stats.seconds, prompt.floor.read_seconds, prompt.floor.compute_seconds(),
      ratio(reads.drives[0].bytes_read, needed_bytes), reads.experts_needed);
  print_ratio(prompt.share_of_floor(), "the floor");
}

}  // namespace millrace
