// What the handlers of the routes share.
#pragma once

#include <condition_variable>
#include <thread>

#include "app/apis/request_reader.h"
#include "app/apis/resources.h"
#include "app/server/request_queue.h"

namespace millrace {

struct Serving {
  const ServedModel& model;
  RequestQueue& queue;
  WorkStore& store;
  RequestMemory& memory;
  Notice log;
  double keep_alive_seconds = 3;
};

// read_request() within the model's context, which a longer prompt's HttpError then names. `source` is an exchange or a
// stored body.
template <typename Source>
void read_prompt_request(Source& source, const ServedModel& model, RequestMemory::Lease& memory,
                         const std::function<void(const Field& body)>& translate) try {
  read_request(source, {model.context_tokens, model.tokenizer.longest_token_bytes()}, memory, translate);
} catch (const PromptTooLong& error) {
  if (model.context_tokens == model.max_positions) throw prompt_too_long(error.what());
  throw prompt_too_long(fmt::format("the memory holds a context of {} tokens; shorten the prompt or raise the budget",
                                    model.context_tokens));
}

// Calls `step` on a thread of its own: often while that returns true, and otherwise once a second or when woken.
class WorkThread {
 public:
  WorkThread(std::function<bool()> step, Notice log);
  WorkThread(const WorkThread&) = delete;
  WorkThread& operator=(const WorkThread&) = delete;
  ~WorkThread();

  void wake();

 private:
  void run(const std::function<bool()>& step, const Notice& log);

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_woken_ = false;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace millrace
