#include "app/cli/reply_printer.h"

#include <bit>
#include <nlohmann/json.hpp>
#include <utility>

#include "app/cli/stats_report.h"
#include "app/terminal/console.h"
#include "base/error.h"

namespace millrace {

void EventPrinter::show(const ReplyEvent& event) {
  if (event.kind == ReplyEvent::Kind::kReasoning) {
    in_reasoning_ = true;
    console().print_aside(event.text);
  } else if (event.kind == ReplyEvent::Kind::kContent) {
    if (std::exchange(in_reasoning_, false)) console().end_line();
    console().print(event.text);
    if (!event.text.empty()) is_line_open_ = !event.text.ends_with('\n');
  } else if (event.kind == ReplyEvent::Kind::kToolCallBegin) {
    console().note("the model calls the tool " + quote(event.text) + ", but this command offers no tools");
  }
}

void EventPrinter::finish() {
  if (std::exchange(is_line_open_, false)) console().print("\n");
  console().end_line();
}

void ReplyPrinter::finish() {
  show(text_.finish());
  printer_.finish();
}

void ReplyPrinter::show(const std::vector<ReplyEvent>& events) {
  if (silent_) return;
  for (const ReplyEvent& event : events) printer_.show(event);
}

namespace {

// Text that streams to the terminal is its own progress, unless a pass is this slow.
constexpr double kSlowPassSeconds = 2;

std::string route_lines(const PassInfo& pass, const LayerReport& report, size_t first_row, size_t end_row) {
  std::string lines;
  const size_t per_row = report.routes.size() / pass.rows;
  for (size_t row = first_row; row < end_row && per_row > 0; ++row) {
    lines += fmt::format(R"({{"pos": {}, "layer": {}, "experts": [)", pass.first_position + row, report.layer);
    for (size_t index = 0; index < per_row; ++index) {
      lines += fmt::format("{}{}", index == 0 ? "" : ", ", report.routes[row * per_row + index].expert);
    }
    lines += "]}\n";
  }
  return lines;
}

void add_layer_spans(Timeline& timeline, const LayerReport& report) {
  const double middle_seconds = report.start_seconds + report.attention_seconds;
  timeline.add_span("layers", fmt::format("layer {} attention", report.layer), report.start_seconds, middle_seconds);
  timeline.add_span("layers", fmt::format("layer {} feed-forward", report.layer), middle_seconds,
                    middle_seconds + report.feed_forward_seconds);
}

}  // namespace

PassReporter::PassReporter(const Engine& engine, ReplyPrinter& printer, const PassRecords& records)
    : engine_(engine), printer_(printer), records_(records) {}

Generation PassReporter::generate(Generator& generator, const GenerationRequest& request) {
  for (const TokenId token : request.written) on_token(token);
  return generator.generate(request, *this);
}

void PassReporter::on_pass(const PassInfo& pass) {
  // The first layer of a long prompt can take minutes.
  if (pass.is_prefill() && layer_times_[0].empty()) {
    console().announce(fmt::format("prompt of {} tokens: starting", pass.prompt_tokens));
  }
  draft_routes_.assign(pass.drafted, {});
  pass_start_seconds_ = now_seconds();
  bytes_before_pass_ = engine_.read_counters().expert_bytes_read;
}

void PassReporter::on_layer(const PassInfo& pass, const LayerReport& report) {
  if (records_.timeline) add_layer_spans(*records_.timeline, report);
  if (records_.routes) {
    const size_t sure_rows = pass.rows - pass.drafted;
    records_.routes->append(bytes_of(route_lines(pass, report, 0, sure_rows)));
    for (size_t row = sure_rows; row < pass.rows; ++row)
      draft_routes_[row - sure_rows] += route_lines(pass, report, row, row + 1);
  }
  std::vector<LayerTime>& times = layer_times_[pass.is_prefill() ? 0 : 1];
  times.resize(engine_.config().layers());
  times[report.layer].attention_seconds += report.attention_seconds;
  times[report.layer].feed_forward_seconds += report.feed_forward_seconds - report.read_wait_seconds;
  times[report.layer].read_wait_seconds += report.read_wait_seconds;
  show_progress(pass, report.layer + 1);
}

void PassReporter::on_pass_end(const PassInfo& pass, const PhaseStats& of_this_pass) {
  const char* phase = pass.is_prefill() ? "prefill" : "decode";
  for (size_t row = 0; records_.routes && row < of_this_pass.accepted; ++row)
    records_.routes->append(bytes_of(draft_routes_[row]));
  if (records_.timeline) {
    records_.timeline->add_span("passes", fmt::format("{} from position {}", phase, pass.first_position),
                                pass_start_seconds_, now_seconds());
    records_.timeline->flush();
  }
  if (records_.events) {
    nlohmann::ordered_json event = {{"event", "pass"}, {"phase", phase}, {"first_position", pass.first_position}};
    event.update(phase_json(of_this_pass, engine_.drives()));
    records_.events->append(bytes_of(json_line(event)));
  }
}

void PassReporter::on_token(TokenId token) {
  if (records_.reply) records_.reply->take(token);
  printer_.push(token);
  if (records_.events) records_.events->append(bytes_of(json_line({{"event", "token"}, {"id", token}})));
}

void PassReporter::on_logits(std::span<const float> logits) {
  static_assert(std::endian::native == std::endian::little);
  if (records_.logits) records_.logits->append(std::as_bytes(logits));
}

void PassReporter::show_progress(const PassInfo& pass, size_t layers_done) {
  const double seconds = now_seconds() - pass_start_seconds_;
  const size_t layers = engine_.config().layers();
  const size_t passes = pass.is_prefill() ? divide_up(pass.prompt_tokens - pass.first_position, pass.rows) : 1;
  const double seconds_left = time_left_.seconds_after_layer(layers_done, layers, passes, seconds);
  if (console().in_terminal_line() && seconds < kSlowPassSeconds) return;
  const std::string work = pass.is_prefill() ? fmt::format("prompt tokens {}-{} of {}", pass.first_position + 1,
                                                           pass.first_position + pass.rows, pass.prompt_tokens)
                                             : fmt::format("token {}", pass.first_position - pass.prompt_tokens + 2);
  console().show_status(
      fmt::format("{}: layer {} of {}, {}, {} left", work, layers_done, layers,
                  format_rate(ratio(engine_.read_counters().expert_bytes_read - bytes_before_pass_, seconds)),
                  format_duration(seconds_left)));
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

}  // namespace millrace
