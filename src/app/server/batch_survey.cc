#include "app/server/batch_survey.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/checksum.h"

namespace millrace {
namespace {

constexpr size_t kMaxBadLines = 100;
constexpr size_t kMaxCustomIdBytes = 512;

// Prompts are compared in stretches that end at a message, or after this many tokens.
constexpr size_t kStretchTokens = 16;
// A shared state costs a save, a load for each request and a pass of waiting, so it must spare this many rows.
constexpr size_t kLeastSparedTokens = 128;

// A collision costs only time, since saved states have keys of their own.
struct Stretch {
  uint32_t end = 0;
  uint32_t checksum = 0;

  auto operator<=>(const Stretch&) const = default;
};

// Without the last token, whose logits no shared state holds.
std::vector<Stretch> stretches_of(const ChatPrompt& prompt) {
  const std::vector<TokenId> tokens = PromptView{prompt.ids, prompt.images}.marked_tokens();
  std::vector<Stretch> stretches;
  for (size_t start = 0, end = 0;; start = end) {
    end = round_down(start, kStretchTokens) + kStretchTokens;
    const auto mark = std::ranges::upper_bound(prompt.marks, start);
    if (mark != prompt.marks.end()) end = std::min(end, *mark);
    if (end >= prompt.ids.size()) return stretches;
    const uint64_t checksum = checksum_of(std::as_bytes(std::span(tokens).subspan(start, end - start)));
    stretches.push_back({static_cast<uint32_t>(end), static_cast<uint32_t>(checksum)});
  }
}

// Requests whose first `depth` stretches are equal.
struct AlikeRequests {
  std::vector<size_t> members;
  size_t depth = 0;
};

// By their next stretch, in the order of their first members.
std::vector<AlikeRequests> split_alike(const AlikeRequests& group, const std::vector<std::vector<Stretch>>& prompts) {
  std::vector<AlikeRequests> parts;
  std::map<Stretch, size_t> places;
  for (const size_t member : group.members) {
    size_t place = parts.size();
    if (group.depth < prompts[member].size())
      place = places.try_emplace(prompts[member][group.depth], place).first->second;
    if (place == parts.size()) parts.push_back({{}, group.depth + 1});
    parts[place].members.push_back(member);
  }
  return parts;
}

// Walks the tree of beginnings, and marks each fork that is worth a saved state.
std::vector<BatchRequest> order_by_beginnings(std::vector<BatchRequest> requests,
                                              const std::vector<std::vector<Stretch>>& prompts) {
  std::vector<BatchRequest> ordered;
  std::vector<AlikeRequests> unvisited = {{std::vector<size_t>(requests.size())}};
  std::iota(unvisited[0].members.begin(), unvisited[0].members.end(), 0);
  while (!unvisited.empty()) {
    const AlikeRequests group = std::move(unvisited.back());
    unvisited.pop_back();
    if (group.members.size() == 1) {
      ordered.push_back(std::move(requests[group.members[0]]));
      continue;
    }
    std::vector<AlikeRequests> parts = split_alike(group, prompts);
    if (parts.size() > 1 && group.depth > 0) {
      const std::vector<size_t>& marks = requests[group.members[0]].marks;
      const size_t length = prompts[group.members[0]][group.depth - 1].end;
      if ((length - (marks.empty() ? 0 : marks.back())) * (parts.size() - 1) >= kLeastSparedTokens) {
        for (const size_t member : group.members) {
          requests[member].marks.push_back(length);
          if (member != group.members[0]) requests[member].shared_tokens = length;
        }
      }
    }
    std::move(parts.rbegin(), parts.rend(), std::back_inserter(unvisited));
  }
  return ordered;
}

BatchRequest describe_request(size_t number, const BatchLine& line) {
  BatchRequest request{number, line.custom_id};
  const ApiRequest& asked = line.api_request;
  for (const ChatPrompt& prompt : asked.prompts) request.prompt_tokens += prompt.ids.size();
  if (asked.max_tokens) request.most_tokens = *asked.max_tokens * asked.choices();
  return request;
}

}  // namespace

std::map<size_t, std::string_view> split_batch_lines(std::string_view text) {
  std::map<size_t, std::string_view> lines;
  for (size_t number = 1; !text.empty(); ++number) {
    std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(text.size(), 1));
    line.remove_prefix(byte_order_mark_bytes(line));  // Of a file that was joined to another.
    if (!trimmed(line).empty()) lines.emplace(number, line);
    if (lines.size() > kMaxBatchRequests) fail("the file has more than {} requests; split it", kMaxBatchRequests);
  }
  if (lines.empty()) fail("the file has no requests; put one on each line");
  return lines;
}

BatchLine read_batch_line(const BatchLines& lines, size_t number, const ServedModel& model,
                          RequestMemory::Lease& memory) {
  BatchLine line;
  const std::string text = lines.text_of(number);
  read_prompt_request(text, model, memory, [&](const Field& root) {
    const Field id = root["custom_id"].required();
    line.custom_id = id.text();
    if (line.custom_id.empty() || line.custom_id.size() > kMaxCustomIdBytes)
      fail("custom_id does not have 1 to {} bytes; give each request a short name", kMaxCustomIdBytes);
    if (!root["method"].is_null() && lower_case(root["method"].text()) != "post")
      fail("method is {}; use POST", quote(root["method"].text()));
    const std::string usual_url = lines.endpoint.empty() ? "/v1/chat/completions" : lines.endpoint;
    const std::string url = root["url"].is_null() ? usual_url : root["url"].text();
    line.protocol = make_protocol(url, model);
    if (!line.protocol || (!lines.endpoint.empty() && url != usual_url))
      fail("url is {}; use {}", quote(url), usual_url);
    line.api_request = line.protocol->read(root["body"].required());
  });
  for (const ChatPrompt& prompt : line.api_request.prompts) {
    if (prompt.ids.empty()) fail("the prompt is empty; give at least one token");
    if (prompt.ids.size() > model.context_tokens)
      fail("the prompt has {} tokens, and the context holds {}; shorten it", prompt.ids.size(), model.context_tokens);
  }
  line.api_request.streams = false;
  line.api_request.urgency = Urgency::kBatch;
  return line;
}

BatchSurvey survey_batch(const BatchLines& lines, const ServedModel& model, RequestMemory& memory,
                         const std::function<void(size_t lines_done)>& progress) {
  BatchSurvey survey;
  std::vector<std::vector<Stretch>> prompts;
  std::map<std::string, size_t> lines_by_id;
  for (const size_t number : lines.numbers) {
    try {
      RequestMemory::Lease lease(memory, RequestMemory::Use::kRequest);
      const BatchLine line = read_batch_line(lines, number, model, lease);
      if (const auto [first, is_new] = lines_by_id.emplace(line.custom_id, number); !is_new)
        fail("custom_id {} is also on line {}; give each request its own", quote(line.custom_id), first->second);
      survey.requests.push_back(describe_request(number, line));
      prompts.push_back(stretches_of(line.api_request.prompts.front()));
    } catch (const Error& error) {
      if (is_worth_a_retry(error)) throw;
      survey.bad_lines.push_back({number, error.what()});
      if (survey.bad_lines.size() == kMaxBadLines) break;
    }
    progress(survey.requests.size() + survey.bad_lines.size());
  }
  survey.requests = order_by_beginnings(std::move(survey.requests), prompts);
  return survey;
}

}  // namespace millrace
