#include "app/server/metrics.h"

#include "engine/text/utf8.h"

namespace millrace {
namespace {

std::string label_value(std::string_view bytes) {
  Utf8Stream stream;
  std::string text = stream.push(bytes);
  text += stream.finish();
  std::string escaped;
  for (const char character : text) {
    if (character == '\\' || character == '"' || character == '\n') escaped += '\\';
    escaped += character == '\n' ? 'n' : character;
  }
  return escaped;
}

// Only counters end in _total.
std::string heading(std::string_view name, std::string_view help) {
  return fmt::format("# HELP millrace_{0} {1}\n# TYPE millrace_{0} {2}\n", name, help,
                     name.ends_with("_total") ? "counter" : "gauge");
}

}  // namespace

Metrics::Figures Metrics::figures() const {
  const std::lock_guard lock(mutex_);
  return figures_;
}

std::string Metrics::fault() const {
  const std::lock_guard lock(mutex_);
  return figures_.fault;
}

std::string Metrics::text() const {
  const Figures now = figures();
  std::string text;
  const auto add = [&](std::string_view name, auto value, std::string_view help) {
    text += heading(name, help) + fmt::format("millrace_{} {}\n", name, value);
  };
  add("model_loaded", now.is_loaded ? 1 : 0, "Whether the model is in memory.");
  add("fault", now.fault.empty() ? 0 : 1, "Whether all work is held for a fault, which /health names.");
  add("running_sequences", now.running, "Sequences that share the passes.");
  add("waiting_requests", now.waiting, "Requests in the queue.");
  add("request_memory_bytes", now.request_memory_bytes, "Set aside for connections, requests and answers under way.");
  add("passes_total", now.passes, "Passes through the model.");
  add("pass_rows_total", now.rows, "Rows of those passes, drafts included.");
  add("pass_seconds_total", now.pass_seconds, "Time in passes.");
  add("read_wait_seconds_total", now.reads.wait_seconds, "The part of it that was spent waiting for drives.");
  add("prompt_tokens_total", now.prompt_tokens, "Tokens of all prompts.");
  add("cached_tokens_total", now.cached_tokens, "The part of them that saved prefixes held.");
  add("generated_tokens_total", now.generated_tokens, "Tokens of all replies.");
  add("drafted_tokens_total", now.drafted, "Drafts that were checked.");
  add("accepted_tokens_total", now.accepted, "Drafts that were right.");
  add("experts_needed_total", now.reads.experts_needed, "Experts, once for each pass that needed them.");
  add("expert_cache_hits_total", now.reads.cache_hits, "The part of them that a cache held.");
  add("expert_bytes_read_total", now.reads.expert_bytes_read, "Bytes of the others.");
  add("peak_resident_bytes", peak_resident_bytes(), "The most memory that the process has held.");

  const auto add_drives = [&](std::string_view name, auto DriveCounters::*counter, std::string_view help) {
    text += heading(name, help);
    for (size_t index = 0; index < std::min(now.drives.size(), now.reads.drives.size()); ++index) {
      text += fmt::format("millrace_{}{{drive=\"{}\",name=\"{}\"}} {}\n", name, index + 1,
                          label_value(now.drives[index].name), now.reads.drives[index].*counter);
    }
  };
  add_drives("drive_read_bytes_total", &DriveCounters::bytes_read, "Bytes read from a drive.");
  add_drives("drive_busy_seconds_total", &DriveCounters::busy_seconds, "Time with a read in flight.");
  add_drives("drive_faults_total", &DriveCounters::faults, "Reads that failed or were wrong.");

  text += heading("requests_total", "Requests to /v1 and /api by their status; 499 is a client that left.");
  for (const auto& [status, count] : now.answers)
    text += fmt::format("millrace_requests_total{{status=\"{}\"}} {}\n", status, count);
  return text;
}

}  // namespace millrace
