// What the handlers of the routes share.
#pragma once

#include <condition_variable>
#include <nlohmann/json.hpp>
#include <thread>

#include "app/server/protocol.h"
#include "app/server/request_queue.h"
#include "app/server/request_reader.h"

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

// Returns the request's method, or throws 405. `methods` is as in "GET, DELETE". HEAD counts as GET.
std::string_view expect_method(HttpExchange& exchange, std::string_view methods);
void respond_json(HttpExchange& exchange, const Object& value);

// Splits what follows `collection` in the path, as in /v1/files/ID/content.
struct ItemPath {
  ItemPath(std::string_view path, std::string_view collection);

  std::string id;
  std::string_view action;
};

HttpError not_stored(std::string_view what, std::string_view id);
HttpError no_such_path(std::string_view path);
// Throws 404 unless it is of that kind and whole.
StoredItem find_stored(WorkStore& store, std::string_view kind, std::string_view what, const std::string& id);
// Throws an HttpError if the disk still holds it.
void erase_stored(WorkStore& store, const std::string& id);
bool change_head(WorkStore& store, std::string_view id, const std::function<void(Object& head, Need& need)>& change);
// Sends an item's content.
void send_stored(HttpExchange& exchange, WorkStore& store, std::string_view id, std::string_view content_type);

// OpenAI's page of a list, by the parameters `after`, `limit` and `order`. `newest_first` all have an id.
Object page_of(std::vector<Object> newest_first, const HttpExchange& exchange, size_t usual_limit);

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
