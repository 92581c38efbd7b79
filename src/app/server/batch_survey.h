// Reading a batch's lines before any work starts: which are bad, and which prompts begin alike.
#pragma once

#include "app/server/serving.h"

namespace millrace {

inline constexpr size_t kMaxBatchRequests = 50'000;

// The lines that are not blank, by their numbers from 1. Throws an Error if there are none or too many.
std::map<size_t, std::string_view> split_batch_lines(std::string_view text);

struct BatchLines {
  std::vector<size_t> numbers;
  std::function<std::string(size_t number)> text_of;
  std::string endpoint;  // If it is not empty, every line must name it.
};

struct BatchRequest {
  size_t line = 0;
  std::string custom_id;
  size_t prompt_tokens = 0;
  size_t shared_tokens = 0;           // The part of them that an earlier request computes.
  std::optional<size_t> most_tokens;  // Of all its choices.
  size_t failures = 0;
  std::vector<size_t> marks;  // The lengths of the beginnings that others share.
};

struct BadLine {
  size_t line = 0;
  std::string message;
};

struct BatchSurvey {
  std::vector<BatchRequest> requests;  // In the order to run them, which keeps those that begin alike together.
  std::vector<BadLine> bad_lines;      // The first hundred.
};

BatchSurvey survey_batch(const BatchLines& lines, const ServedModel& model, RequestMemory& memory,
                         const std::function<void(size_t lines_done)>& progress);

struct BatchLine {
  std::string custom_id;
  std::unique_ptr<Protocol> protocol;
  ApiRequest api_request;
};

// Throws an Error that names the field.
BatchLine read_batch_line(const BatchLines& lines, size_t number, const ServedModel& model,
                          RequestMemory::Lease& memory);

}  // namespace millrace
