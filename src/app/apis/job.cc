#include "app/apis/job.h"

#include <utility>

#include "app/apis/protocol.h"

namespace millrace {
namespace {

// These count the copies that any API makes, and the slack of vectors that grow.
constexpr uint64_t kBytesPerChoice = 4 * kKiB;  // With a last token that could not be paid for.
constexpr uint64_t kBytesPerArgument = 2 * kKiB;
constexpr uint64_t kBytesPerRunningPosition = 24;
constexpr uint64_t kBytesPerReplyToken = 32;
constexpr uint64_t kBytesPerTextByte = 16;
constexpr uint64_t kBytesPerScoreCopy = 3 * sizeof(ScoredToken);

// A client may read nothing until the end, so a stream's deltas count like the reply itself.
uint64_t score_bytes(const ApiRequest& api_request) {
  if (!api_request.top_logprobs) return 0;
  const uint64_t copies = api_request.is_chat ? 3 : api_request.streams ? 2 : 1;
  return copies * (kBytesPerScoreCopy + *api_request.top_logprobs * sizeof(Logprob));
}

uint64_t bytes_before_reply(const ApiRequest& api_request, size_t running_positions) {
  uint64_t bytes = running_positions * kBytesPerRunningPosition;
  if (api_request.urgency == Urgency::kAwaited) bytes += AnswerWriter::kMostHeldBytes;
  bytes += api_request.choices() * kBytesPerChoice + (2 + api_request.choices()) *
                                                         api_request.adjustments.biases.size() *
                                                         sizeof(api_request.adjustments.biases.front());
  for (const CallFormat& call :
       api_request.format ? std::span(api_request.format->calls) : std::span<const CallFormat>())
    bytes += (1 + call.arguments.size()) * kBytesPerArgument;
  for (const std::string& stop : api_request.stop_texts) bytes += stop.size();
  for (const ChatPrompt& prompt : api_request.prompts) {
    bytes += prompt.ids.capacity() * sizeof(TokenId);
    for (const auto& [position, image] : prompt.images) bytes += sizeof(Image) + image->file.capacity();
    if (api_request.scores_prompt)
      bytes += api_request.choices_per_prompt * prompt.ids.size() * score_bytes(api_request);
  }
  return bytes;
}

}  // namespace

int status_of(const Error& error) {
  const auto* refusal = dynamic_cast<const HttpError*>(&error);
  return refusal != nullptr ? refusal->status() : 400;
}

Job::Job(ApiRequest api_request, RequestMemory& memory, size_t running_positions)
    : memory_(memory, RequestMemory::Use::kAnswer),
      request_(std::move(api_request)),
      choices_(request_.choices()),
      unfinished_(request_.choices()) {
  memory_.hold(bytes_before_reply(request_, running_positions));
  update_.is_over = is_finished();
}

bool Job::pay_for_token(size_t text_bytes) {
  ++tokens_;
  return memory_.try_hold(memory_.bytes() + kBytesPerReplyToken + text_bytes * kBytesPerTextByte +
                          score_bytes(request_) + (request_.streams ? 2 * sizeof(Delta) : 0));
}

void Job::post(Delta delta) {
  if (!request_.streams) return;
  const std::lock_guard lock(mutex_);
  update_.deltas.push_back(std::move(delta));
  changed_.notify_one();
}

void Job::post(const PromptProgress& progress) {
  const std::lock_guard lock(mutex_);
  update_.progress = progress;
}

void Job::finish(size_t index, Choice choice) {
  const std::lock_guard lock(mutex_);
  choices_[index] = std::move(choice);
  if (--unfinished_ > 0) return;
  update_.is_over = true;
  changed_.notify_one();
}

void Job::fail(const HttpError& error) {
  const std::lock_guard lock(mutex_);
  if (is_dropped_.exchange(true)) return;
  update_.failure = error;
  update_.is_over = true;
  changed_.notify_one();
}

Job::Update Job::wait(double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                    [this] { return update_.is_over || !update_.deltas.empty(); });
  return std::exchange(update_, {});
}

// A prompt counts once, however many choices it has.
Usage Job::usage() const {
  Usage usage;
  for (size_t index = 0; index < choices_.size(); ++index) {
    usage.completion_tokens += choices_[index].tokens;
    usage.reasoning_tokens += choices_[index].reasoning_tokens;
    if (index % request_.choices_per_prompt != 0) continue;
    usage.prompt_tokens += request_.prompt_of(index).ids.size();
    usage.cached_tokens += choices_[index].cached_tokens;
  }
  return usage;
}

}  // namespace millrace
