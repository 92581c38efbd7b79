#include "app/server/job.h"

#include <utility>

#include "app/server/answer_writer.h"

namespace millrace {
namespace {

// These count the copies that any API makes, and the slack of vectors that grow.
constexpr uint64_t kBytesPerChoice = 4 * kKiB;  // With a last token that could not be paid for.
constexpr uint64_t kBytesPerRunningPosition = 24;
constexpr uint64_t kBytesPerReplyToken = 32;
constexpr uint64_t kBytesPerTextByte = 16;
constexpr uint64_t kBytesPerScoreCopy = 3 * sizeof(ScoredToken);

// A client may read nothing until the end, so a stream's deltas count like the reply itself.
uint64_t score_bytes(const Ask& ask) {
  if (!ask.top_logprobs) return 0;
  const uint64_t copies = ask.is_chat ? 3 : ask.streams ? 2 : 1;
  return copies * (kBytesPerScoreCopy + *ask.top_logprobs * sizeof(Logprob));
}

uint64_t bytes_before_reply(const Ask& ask, size_t running_positions) {
  uint64_t bytes = AnswerWriter::kMostHeldBytes + running_positions * kBytesPerRunningPosition;
  bytes += ask.choices() * kBytesPerChoice +
           (2 + ask.choices()) * ask.adjustments.biases.size() * sizeof(ask.adjustments.biases.front());
  for (const std::string& stop : ask.stop_texts) bytes += stop.size();
  for (const ChatPrompt& prompt : ask.prompts) {
    bytes += prompt.ids.capacity() * sizeof(TokenId);
    if (ask.scores_prompt) bytes += ask.choices_per_prompt * prompt.ids.size() * score_bytes(ask);
  }
  return bytes;
}

}  // namespace

Job::Job(Ask ask, RequestMemory& memory, size_t running_positions)
    : memory_(memory, RequestMemory::Use::kAnswer),
      ask_(std::move(ask)),
      choices_(ask_.choices()),
      unfinished_(ask_.choices()) {
  memory_.hold(bytes_before_reply(ask_, running_positions));
}

bool Job::pay_for_token(size_t text_bytes) {
  return memory_.try_hold(memory_.bytes() + kBytesPerReplyToken + text_bytes * kBytesPerTextByte + score_bytes(ask_) +
                          (ask_.streams ? 2 * sizeof(Delta) : 0));
}

void Job::post(Delta delta) {
  if (!ask_.streams) return;
  const std::lock_guard lock(mutex_);
  news_.deltas.push_back(std::move(delta));
  changed_.notify_one();
}

void Job::post(const PromptProgress& progress) {
  const std::lock_guard lock(mutex_);
  news_.progress = progress;
}

void Job::finish(size_t index, Choice choice) {
  const std::lock_guard lock(mutex_);
  choices_[index] = std::move(choice);
  if (--unfinished_ > 0) return;
  news_.is_over = true;
  changed_.notify_one();
}

void Job::fail(const HttpError& error) {
  const std::lock_guard lock(mutex_);
  if (is_dropped_.exchange(true)) return;
  news_.failure = error;
  news_.is_over = true;
  changed_.notify_one();
}

Job::News Job::wait(double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                    [this] { return news_.is_over || !news_.deltas.empty(); });
  return std::exchange(news_, {});
}

// A prompt counts once, however many choices it has.
Usage Job::usage() const {
  Usage usage;
  for (size_t index = 0; index < choices_.size(); ++index) {
    usage.completion_tokens += choices_[index].tokens;
    usage.reasoning_tokens += choices_[index].reasoning_tokens;
    if (index % ask_.choices_per_prompt != 0) continue;
    usage.prompt_tokens += ask_.prompt_of(index).ids.size();
    usage.cached_tokens += choices_[index].cached_tokens;
  }
  return usage;
}

}  // namespace millrace
