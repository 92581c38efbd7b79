#include "server/job.h"

#include <utility>

namespace millrace {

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
