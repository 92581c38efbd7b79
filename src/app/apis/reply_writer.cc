#include "app/apis/reply_writer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/stopwatch.h"

namespace millrace {
namespace {

using Kind = ReplyEvent::Kind;

ScoredToken score(TokenId token, std::span<const float> logits, size_t alternatives) {
  const double highest = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - highest);
  const auto logprob_of = [&](TokenId id) { return Logprob{id, logits[id] - highest - std::log(total)}; };

  std::vector<TokenId> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto end = ids.begin() + static_cast<ptrdiff_t>(std::min(alternatives, ids.size()));
  std::partial_sort(ids.begin(), end, ids.end(), [&](TokenId left, TokenId right) {
    return logits[left] != logits[right] ? logits[left] > logits[right] : left < right;
  });
  ScoredToken scored{logprob_of(token)};
  scored.likeliest.reserve(alternatives);
  std::transform(ids.begin(), end, std::back_inserter(scored.likeliest), logprob_of);
  return scored;
}

template <typename Number>
void append_number(Number value, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <typename Number>
Number take_number(std::string_view& bytes) {
  Number value{};
  const size_t size_bytes = std::min(sizeof value, bytes.size());
  std::memcpy(&value, bytes.data(), size_bytes);
  bytes.remove_prefix(size_bytes);
  return value;
}

// The length of the longest end of `text` that `stop` begins with.
size_t overlap(std::string_view text, std::string_view stop) {
  size_t length = std::min(text.size(), stop.size());
  while (!text.ends_with(stop.substr(0, length))) --length;
  return length;
}

}  // namespace

ReplyWriter::ReplyWriter(Job& job, size_t choice, const Tokenizer& tokenizer, size_t layers, uint64_t id_seed)
    : job_(job),
      choice_(choice),
      tokenizer_(tokenizer),
      layers_(layers),
      position_(job.api_request().prompt_of(choice).ids.size()) {
  if (job.api_request().is_chat) parser_.emplace(tokenizer, job.api_request().thinks, id_seed);
}

void ReplyWriter::on_pass(const PassInfo& pass) {
  if (progress_ || !pass.is_prefill()) return;
  progress_ = {pass.prompt_tokens, pass.first_position, static_cast<double>(pass.first_position)};
  start_seconds_ = now_seconds();
  job_.post(*progress_);
}

void ReplyWriter::on_layer(const PassInfo& pass, const LayerReport& report) {
  if (!progress_ || !pass.is_prefill()) return;
  PromptProgress& progress = *progress_;
  progress.done_tokens = static_cast<double>(pass.first_position) + ratio(pass.rows * (report.layer + 1), layers_);
  progress.seconds_left =
      (now_seconds() - start_seconds_) * ratio(static_cast<double>(progress.tokens) - progress.done_tokens,
                                               progress.done_tokens - static_cast<double>(progress.cached_tokens));
  job_.post(progress);
}

void ReplyWriter::on_prediction(size_t position, TokenId token, std::span<const float> logits) {
  if (const auto alternatives = job_.api_request().top_logprobs)
    predictions_[position] = score(token, logits, *alternatives);
}

std::string ReplyWriter::next_scores() const {
  std::string bytes;
  const auto append = [&](const Logprob& logprob) {
    append_number<uint32_t>(logprob.token, bytes);
    append_number<double>(logprob.value, bytes);
  };
  for (const auto& [position, scored] : predictions_) {
    if (position > position_) break;
    append_number(static_cast<uint32_t>(position), bytes);
    append_number(static_cast<uint8_t>(scored.likeliest.size()), bytes);
    append(scored.chosen);
    std::ranges::for_each(scored.likeliest, append);
  }
  return bytes;
}

void ReplyWriter::restore_scores(std::string_view bytes) {
  const auto take_logprob = [&] { return Logprob{take_number<uint32_t>(bytes), take_number<double>(bytes)}; };
  while (!bytes.empty()) {
    ScoredToken& scored = predictions_[take_number<uint32_t>(bytes)];
    scored.likeliest.resize(take_number<uint8_t>(bytes));
    scored.chosen = take_logprob();
    std::ranges::generate(scored.likeliest, take_logprob);
  }
}

void ReplyWriter::add_prompt_scores() {
  const size_t prompt_tokens = job_.api_request().prompt_of(choice_).ids.size();
  for (; !predictions_.empty() && predictions_.begin()->first < prompt_tokens; predictions_.erase(predictions_.begin()))
    result_.scores.push_back(std::move(predictions_.begin()->second));
}

void ReplyWriter::on_token(TokenId token) {
  add_prompt_scores();
  auto scored = predictions_.extract(position_++);
  const bool has_text = token < tokenizer_.vocab_size();
  is_out_of_room_ = !job_.pay_for_token(has_text ? tokenizer_.bytes_of(token).size() : 0);
  if (!has_text) return;
  if (scored) unplaced_scores_.push_back(std::move(scored.mapped()));
  if (!parser_) return add_content(raw_text_.push(tokenizer_.bytes_of(token)));
  if (tokenizer_.is_special(token)) unplaced_scores_.clear();
  take(parser_->push(token));
  if (job_.api_request().thinks && !has_answer_) ++result_.reasoning_tokens;
}

void ReplyWriter::take(std::vector<ReplyEvent> events) {
  for (ReplyEvent& event : events) {
    if (has_ended_) return;
    has_answer_ = has_answer_ || event.kind != Kind::kReasoning;
    if (event.kind == Kind::kContent) {
      add_content(event.text);
      continue;
    }
    release_content(result_.message.content.size());
    unplaced_scores_.clear();
    has_ended_ = event.kind == Kind::kToolCallEnd && job_.api_request().ends_after_one_call;
    job_.post({choice_, std::move(event)});
  }
}

void ReplyWriter::add_content(std::string_view text) {
  if (has_ended_) return;
  std::move(unplaced_scores_.begin(), unplaced_scores_.end(), std::back_inserter(result_.scores));
  unplaced_scores_.clear();
  std::string& content = result_.message.content;
  content += text;
  size_t held_bytes = 0;
  size_t first_stop = std::string::npos;
  for (const std::string& stop : job_.api_request().stop_texts) {
    held_bytes = std::max(held_bytes, overlap(std::string_view(content).substr(released_bytes_), stop));
    if (const size_t found = content.find(stop, released_bytes_); found < first_stop) {
      first_stop = found;
      result_.stop_text = stop;
    }
  }
  has_ended_ = first_stop != std::string::npos;
  if (has_ended_) content.resize(first_stop);
  if (has_ended_ || content.size() - held_bytes > released_bytes_)
    release_content(content.size() - (has_ended_ ? 0 : held_bytes));
}

void ReplyWriter::release_content(size_t end) {
  if (end == released_bytes_ && released_scores_ == result_.scores.size()) return;
  job_.post({choice_,
             {Kind::kContent, result_.message.content.substr(released_bytes_, end - released_bytes_)},
             {result_.scores.begin() + static_cast<ptrdiff_t>(released_scores_), result_.scores.end()}});
  released_bytes_ = end;
  released_scores_ = result_.scores.size();
}

Choice ReplyWriter::finish(const Generation& generation) {
  add_prompt_scores();
  if (parser_) {
    take(parser_->finish());
    result_.message.reasoning = parser_->message().reasoning;
    result_.message.tool_calls = parser_->message().tool_calls;
  } else {
    // Evaluation harnesses count on a score for every token, and so for a stop token too.
    if (auto scored = predictions_.extract(position_)) unplaced_scores_.push_back(std::move(scored.mapped()));
    add_content(raw_text_.finish());
  }
  release_content(result_.message.content.size());
  result_.tokens = generation.ids.size();
  result_.cached_tokens = generation.stats.reused_tokens;
  result_.prompt_seconds = generation.stats.prefill.seconds;
  result_.reply_seconds = generation.stats.decode.seconds;
  if (!result_.message.tool_calls.empty()) result_.ending = Ending::kToolCalls;
  if (generation.finish_reason == FinishReason::kLength || is_out_of_room()) result_.ending = Ending::kLength;
  if (!result_.stop_text.empty()) result_.ending = Ending::kStopText;
  return std::move(result_);
}

}  // namespace millrace
