#pragma once

#include "app/cli/generation_options.h"
#include "app/server/batch_survey.h"

namespace millrace {

// The input file of `batch`: OpenAI's JSON lines, or a prompt on each line.
class BatchInput {
 public:
  // The options shape the requests that prompts become.
  BatchInput(const std::filesystem::path& path, const GenerationOptions& options);
  BatchInput(const BatchInput&) = delete;
  BatchInput& operator=(const BatchInput&) = delete;

  const BatchLines& lines() const { return lines_; }
  // Reports each bad line on the console, and then fails.
  std::vector<BatchRequest> check(const ServedModel& model) const;

 private:
  std::filesystem::path path_;
  std::string text_;
  std::map<size_t, std::string_view> by_number_;
  BatchLines lines_;
};

}  // namespace millrace
