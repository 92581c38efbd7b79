#include "app/cli/batch_input.h"

#include "app/cli/prompt_input.h"
#include "app/terminal/console.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxBatchFileBytes = 200'000'000;

// A prompt may be JSON too, but hardly one with this member.
bool holds_requests(const std::filesystem::path& path, const std::map<size_t, std::string_view>& lines) {
  const std::string extension = lower_case(path.extension().string());
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") return true;
  return std::ranges::any_of(lines, [](const auto& entry) {
    const std::string_view line = trimmed(entry.second);
    return line.starts_with('{') && line.find("custom_id") != std::string_view::npos;
  });
}

Object request_without_prompt(const GenerationOptions& options) {
  Object body = Object::object();
  const auto add = [&](const char* key, const auto& value) {
    if (value) body[key] = *value;
  };
  add("reasoning_effort", options.reasoning_effort);
  add("temperature", options.sampling.temperature);
  add("top_k", options.sampling.top_k);
  add("top_p", options.sampling.top_p);
  add("min_p", options.sampling.min_p);
  add("seed", options.sampling.seed);
  add("json_schema", options.json_schema);
  if (options.system) body["messages"].push_back({{"role", "system"}, {"content", *options.system}});
  return body;
}

}  // namespace

BatchInput::BatchInput(const std::filesystem::path& path, const GenerationOptions& options)
    : path_(path), text_(read_text_file(path, kMaxBatchFileBytes)), by_number_(split_batch_lines(text_)) {
  for (const auto& [number, line] : by_number_) {
    if (line.find('\0') != std::string_view::npos)
      fail("line {} of {} has a zero byte, so it is not text; save it as UTF-8", number, quote_path(path));
    lines_.numbers.push_back(number);
  }
  const Object shared = request_without_prompt(options);
  if (holds_requests(path, by_number_)) {
    if (!shared.empty())
      fail(
          "--system, --json-schema, --reasoning-effort and the sampling options are for a file of prompts; put them in "
          "each body");
    lines_.text_of = [this](size_t number) { return std::string(by_number_.at(number)); };
    return;
  }
  lines_.text_of = [this, shared](size_t number) {
    check_utf8(by_number_.at(number), "it");
    Object body = shared;
    body["messages"].push_back({{"role", "user"}, {"content", by_number_.at(number)}});
    return spell({{"custom_id", fmt::format("line-{}", number)}, {"body", std::move(body)}});
  };
}

std::vector<BatchRequest> BatchInput::check(const ServedModel& model) const {
  RequestMemory memory(available_memory_bytes());
  BatchSurvey survey = survey_batch(lines_, model, memory, [&](size_t done) {
    interruption().throw_if_requested();
    console().show_status(fmt::format("checking the batch: {} lines left", lines_.numbers.size() - done));
  });
  console().clear_status();
  if (survey.bad_lines.empty()) return std::move(survey.requests);
  const auto describe = [this](const BadLine& bad) {
    return fmt::format("line {} of {}: {}", bad.line, quote_path(path_), bad.message);
  };
  for (const BadLine& bad : std::span(survey.bad_lines).first(survey.bad_lines.size() - 1))
    console().error(describe(bad));
  throw Error(describe(survey.bad_lines.back()));
}

}  // namespace millrace
