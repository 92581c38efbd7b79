#include "cli/pass_reporter.h"

#include <bit>

#include "base/error.h"
#include "cli/console.h"

namespace millrace {
namespace {

// Text that streams to the terminal is its own progress, and is worth breaking only for a pass this slow.
constexpr double kSlowPassSeconds = 10;

std::string route_lines(const PassInfo& pass, const LayerReport& report) {
  std::string lines;
  const size_t per_row = report.routes.size() / pass.rows;
  for (size_t row = 0; row < pass.rows && per_row > 0; ++row) {
    lines += fmt::format(R"({{"pos": {}, "layer": {}, "experts": [)", pass.first_position + row, report.layer);
    for (size_t index = 0; index < per_row; ++index) {
      lines += fmt::format("{}{}", index == 0 ? "" : ", ", report.routes[row * per_row + index].expert);
    }
    lines += "]}\n";
  }
  return lines;
}

double per_second(size_t count, double seconds) { return seconds > 0 ? static_cast<double>(count) / seconds : 0; }

}  // namespace

PassReporter::PassReporter(const Engine& engine, ReplyPrinter& printer, const PassRecords& records)
    : engine_(engine), printer_(printer), records_(records) {}

void PassReporter::on_pass(const PassInfo& /*pass*/) {
  pass_time_ = {};
  bytes_before_pass_ = engine_.expert_counters().bytes_read;
}

void PassReporter::on_layer(const PassInfo& pass, const LayerReport& report) {
  if (records_.routes) records_.routes->append(bytes_of(route_lines(pass, report)));
  std::vector<LayerTime>& times = layer_times_[pass.is_prefill() ? 0 : 1];
  times.resize(engine_.config().layers());
  times[report.layer].attention_seconds += report.attention_seconds;
  times[report.layer].feed_forward_seconds += report.feed_forward_seconds - report.read_wait_seconds;
  times[report.layer].read_wait_seconds += report.read_wait_seconds;
  show_progress(pass, report.layer + 1);
}

void PassReporter::on_logits(std::span<const float> logits) {
  static_assert(std::endian::native == std::endian::little);
  if (records_.logits) records_.logits->append(std::as_bytes(logits));
}

void PassReporter::show_progress(const PassInfo& pass, size_t layers_done) const {
  const double seconds = pass_time_.seconds();
  if (console().in_terminal_line() && seconds < kSlowPassSeconds) return;
  const size_t layers = engine_.config().layers();
  const size_t passes = pass.is_prefill() ? divide_up(pass.prompt_tokens - pass.first_position, pass.rows) : 1;
  const std::string work = pass.is_prefill() ? fmt::format("prompt tokens {}-{} of {}", pass.first_position + 1,
                                                           pass.first_position + pass.rows, pass.prompt_tokens)
                                             : fmt::format("token {}", pass.first_position - pass.prompt_tokens + 2);
  console().show_status(
      fmt::format("{}: layer {} of {}, {}, {} left", work, layers_done, layers,
                  format_rate(per_second(engine_.expert_counters().bytes_read - bytes_before_pass_, seconds)),
                  format_duration(seconds * static_cast<double>(passes * layers - layers_done) /
                                  static_cast<double>(layers_done))));
}

void PassReporter::print_layer_profile() const {
  console().note("phase   layer  kind  attention_ms  feed_forward_ms  read_wait_ms");
  for (size_t phase = 0; phase < layer_times_.size(); ++phase) {
    for (size_t layer = 0; layer < layer_times_[phase].size(); ++layer) {
      const LayerTime& time = layer_times_[phase][layer];
      console().note(fmt::format("{:6}  {:5}  {:4}  {:12.2f}  {:15.2f}  {:12.2f}", phase == 0 ? "prompt" : "decode",
                                 layer, engine_.config().attention[layer] == AttentionKind::kKda ? "KDA" : "MLA",
                                 time.attention_seconds * 1e3, time.feed_forward_seconds * 1e3,
                                 time.read_wait_seconds * 1e3));
    }
  }
}

void print_stats(const Engine& engine, size_t prompt_tokens, const Generation& generation) {
  const GenerationStats& stats = generation.stats;
  console().note("model: " + engine.description());
  console().note(fmt::format("prompt: {} tokens ({} reused) in {}, {:.2f} tokens/s; passes: {}", prompt_tokens,
                             stats.reused_tokens, format_duration(stats.prefill_seconds),
                             per_second(prompt_tokens - stats.reused_tokens, stats.prefill_seconds),
                             stats.passes - stats.decode_passes));
  console().note(fmt::format("decode: {} tokens in {}, {:.2f} tokens/s after the first; passes: {}",
                             generation.ids.size(), format_duration(stats.decode_seconds),
                             per_second(stats.decode_passes, stats.decode_seconds), stats.decode_passes));
  console().note(fmt::format("experts: {} read, {} spent waiting for them", format_bytes(stats.experts.bytes_read),
                             format_duration(stats.experts.wait_seconds)));
}

}  // namespace millrace
