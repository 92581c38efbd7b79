#include "app/server/batch_routes.h"

#include <algorithm>

#include "app/server/file_routes.h"

namespace millrace {
namespace {

// Later ones wait unchecked. Each holds a list of its requests in memory.
constexpr size_t kMostOpenBatches = 16;
constexpr double kBatchLookSeconds = 1;
constexpr size_t kMaxMetadataBytes = 16 * kKiB;
constexpr size_t kAttempts = 5;
constexpr size_t kLinesPerWrite = 256;

// A stored head is the API's object, and the identity of the model that is to run it.
constexpr const char* kModelKey = "millrace_model";

void set_status(Object& batch, const std::string& status) {
  batch["status"] = status;
  batch[status + "_at"] = unix_seconds();
}

void refuse_lines(Object& batch, const std::vector<BadLine>& bad_lines) {
  Object data = Object::array();
  for (const BadLine& bad : bad_lines) {
    data.push_back({{"code", "invalid_request"},
                    {"line", bad.line > 0 ? Object(bad.line) : Object()},
                    {"message", bad.message},
                    {"param", nullptr}});
  }
  batch["errors"] = {{"object", "list"}, {"data", std::move(data)}};
}

Object read_new_batch(const Field& body, const ServedModel& model) {
  const std::string endpoint = body["endpoint"].required().text();
  if (!make_protocol(endpoint, model))
    fail("endpoint is {}; use /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages", quote(endpoint));
  if (spaced_json(body["metadata"].value()).size() > kMaxMetadataBytes)
    fail("metadata is larger than {}; shorten it", format_bytes(kMaxMetadataBytes));
  Object batch = {{"id", ordered_id(kBatchKind)},
                  {"object", "batch"},
                  {"endpoint", endpoint},
                  {"model", model.name},
                  {"input_file_id", body["input_file_id"].required().text()},
                  {"completion_window", "24h"},
                  {"status", "validating"},
                  {"created_at", unix_seconds()},
                  {"request_counts", {{"total", 0}, {"completed", 0}, {"failed", 0}}},
                  {"metadata", object_of(body["metadata"].value())},
                  {kModelKey, model.identity}};
  for (const char* key : {"errors", "output_file_id", "error_file_id", "in_progress_at", "completed_at", "failed_at",
                          "cancelling_at", "cancelled_at", "expires_at"})
    batch[key] = nullptr;
  return batch;
}

}  // namespace

struct BatchRoutes::Running {
  std::string id;
  WorkStore::Claim claim;
  std::unique_ptr<BatchRun> run;
  Stopwatch since_estimate;
};

BatchRoutes::BatchRoutes(const Serving& serving) : serving_(serving), thread_([this] { return step(); }, serving.log) {}

BatchRoutes::~BatchRoutes() { is_stopping_ = true; }

// The batch has its own copy, so that the file may be deleted meanwhile.
void BatchRoutes::copy_lines(const StoredItem& file, const std::string& batch_id) const {
  WorkStore& store = serving_.store;
  const uint64_t size_bytes = Object::parse(file.head)["bytes"];
  RequestMemory::Lease memory(serving_.memory, RequestMemory::Use::kRequest);
  memory.hold(size_bytes);
  std::string bytes;
  bytes.reserve(size_bytes);
  store.read(file.id, Track::kContent, 0, [&](const StoredPart& part) { bytes += part.bytes; });
  if (bytes.size() != size_bytes) throw not_stored("file", file.id);
  const std::string text = decode_text(std::move(bytes), "the file");
  std::vector<StoredPart> parts;
  uint64_t part_bytes = 0;
  for (const auto& [number, line] : split_batch_lines(text)) {
    parts.push_back({Track::kRequests, static_cast<int64_t>(number), std::string(line)});
    part_bytes += line.size();
    if (parts.size() < kLinesPerWrite && part_bytes < kMiB) continue;
    store.add(batch_id, std::exchange(parts, {}));
    part_bytes = 0;
  }
  store.add(batch_id, parts);
}

void BatchRoutes::create(HttpExchange& exchange) {
  WorkStore& store = serving_.store;
  Object batch;
  RequestMemory::Lease memory(serving_.memory, RequestMemory::Use::kRequest);
  read_request(exchange, {}, memory, [&](const Field& body) { batch = read_new_batch(body, serving_.model); });
  const StoredItem file = find_stored(store, kFileKind, "file", batch["input_file_id"]);
  const std::string id = batch["id"];
  store.mark_used(file);
  store.put({.id = id, .need = Need::kWanted});
  try {
    copy_lines(file, id);
  } catch (const HttpError&) {
    store.erase(id);
    throw;
  } catch (const Error& error) {
    refuse_lines(batch, {{0, error.what()}});
    set_status(batch, "failed");
  }
  StoredItem stored;
  store.update(id, [&](StoredItem& item) {
    item.head = spell(batch);
    item.need = batch["status"] == "failed" ? Need::kSpare : Need::kUnfinished;
    stored = item;
  });
  if (stored.head.empty()) throw not_stored("batch", id);
  store.update(file.id, [](StoredItem& used) { used.need = Need::kSpare; });
  may_have_news_ = true;
  thread_.wake();
  respond_json(exchange, described(stored));
}

Object BatchRoutes::described(const StoredItem& item) {
  Object batch = Object::parse(item.head);
  batch.erase(kModelKey);
  const std::lock_guard lock(mutex_);
  const auto left = seconds_left_.find(item.id);
  batch["seconds_left"] =
      left != seconds_left_.end() && batch["status"] == "in_progress" ? Object(left->second) : Object();
  return batch;
}

void BatchRoutes::serve(HttpExchange& exchange) {
  WorkStore& store = serving_.store;
  const ItemPath path(exchange.path(), kPath);
  if (path.id.empty() && expect_method(exchange, "GET, POST") == "POST") return create(exchange);
  if (path.id.empty()) {
    std::vector<Object> batches;
    for (const StoredItem& item : store.list(kBatchKind)) {
      if (!item.head.empty()) batches.push_back(described(item));
    }
    return respond_json(exchange, page_of(std::move(batches), exchange, 20));
  }
  if (!path.action.empty() && path.action != "cancel") throw no_such_path(exchange.path());
  expect_method(exchange, path.action.empty() ? "GET" : "POST");
  StoredItem item = find_stored(store, kBatchKind, "batch", path.id);
  if (path.action == "cancel") {
    change_head(store, item.id, [&](Object& batch, const Need& need) {
      if (need == Need::kUnfinished && batch["status"] != "cancelling") set_status(batch, "cancelling");
      item.head = spell(batch);
    });
    may_have_news_ = true;
    thread_.wake();
  }
  respond_json(exchange, described(item));
}

bool BatchRoutes::step() {
  if (may_have_news_.exchange(false) || since_look_.seconds() >= kBatchLookSeconds) {
    since_look_ = {};
    const std::vector<StoredItem> items = serving_.store.list(kBatchKind, Need::kUnfinished);
    std::for_each(items.rbegin(), items.rend(), [this](const StoredItem& item) { take_up(item); });
  }
  // The oldest comes first, and the next gets the places that it leaves.
  size_t places = serving_.queue.places_for_batches();
  running_.remove_if([&](Running& running) {
    const bool goes_on = follow(running, places);
    if (goes_on) places -= std::min(places, running.run->under_way());
    const std::lock_guard lock(mutex_);
    if (!goes_on) seconds_left_.erase(running.id);
    return !goes_on;
  });
  return !running_.empty();
}

void BatchRoutes::take_up(const StoredItem& item) try {
  WorkStore& store = serving_.store;
  const std::string& id = item.id;
  if (item.head.empty()) return;  // It is that of a batch command.
  const Object batch = Object::parse(item.head);
  WorkStore::Claim claim = store.claim(id);
  if (!claim) return;
  if (batch["status"] == "cancelling") return finish(id, "cancelled");
  if (batch[kModelKey] != serving_.model.identity || running_.size() == kMostOpenBatches) return;

  const std::set<int64_t> numbers = store.numbers(id, Track::kRequests);
  if (numbers.empty()) return;  // Another process has finished it since it was listed.
  const std::set<int64_t> completed = store.numbers(id, Track::kResults);
  const std::set<int64_t> failed = store.numbers(id, Track::kFailures);
  BatchLines lines{
      {},
      [&store, id](size_t number) { return store.read_part(id, Track::kRequests, static_cast<int64_t>(number)); },
      batch["endpoint"]};
  std::ranges::copy_if(numbers, std::back_inserter(lines.numbers),
                       [&](int64_t number) { return !completed.contains(number) && !failed.contains(number); });
  BatchSurvey survey = survey_batch(lines, serving_.model, serving_.memory, [this](size_t) {
    if (is_stopping_) throw Cancelled();
  });
  if (batch["status"] == "validating" && !survey.bad_lines.empty()) {
    change_head(store, id, [&](Object& head, Need&) { refuse_lines(head, survey.bad_lines); });
    return finish(id, "failed");
  }
  change_head(store, id, [&](Object& head, Need&) {
    if (head["status"] == "validating") set_status(head, "in_progress");
    head["request_counts"] = {{"total", numbers.size()}, {"completed", completed.size()}, {"failed", failed.size()}};
  });

  // A line that a restart with less memory has made bad fails by itself.
  std::deque<BatchRequest> requests(survey.requests.begin(), survey.requests.end());
  std::set<size_t> left_out(lines.numbers.begin(), lines.numbers.end());
  for (const BatchRequest& request : requests) left_out.erase(request.line);
  for (const size_t number : left_out)
    requests.push_back({number, parse_json(lines.text_of(number), "the line")["custom_id"].text});

  const auto id_of = [id](const BatchRequest& request) {
    return fmt::format("batch_req_{}_{}", id.substr(kBatchKind.size()), request.line);
  };
  const auto on_result = [&store, id](const BatchRequest& request, const std::string& result, bool has_failed) {
    store.add(id, {has_failed ? Track::kFailures : Track::kResults, static_cast<int64_t>(request.line), result});
    change_head(store, id, [&](Object& head, Need&) {
      Object& count = head["request_counts"][has_failed ? "failed" : "completed"];
      count = count.get<size_t>() + 1;
    });
  };
  running_.push_back({id, std::move(claim),
                      std::make_unique<BatchRun>(serving_, id, std::move(lines), std::move(requests),
                                                 BatchRun::Settings{id_of, on_result, kAttempts})});
} catch (const Cancelled&) {
  // The server is stopping, and the next one checks the batch again.
}

bool BatchRoutes::follow(Running& running, size_t places) {
  const std::optional<StoredItem> item = serving_.store.find(running.id);
  if (!item) return false;
  const bool is_cancelled = Object::parse(item->head)["status"] == "cancelling";
  running.run->step(is_cancelled ? 0 : places);
  if (is_cancelled || running.run->is_done()) {
    running.run.reset();
    finish(running.id, is_cancelled ? "cancelled" : "completed");
    may_have_news_ = true;
    return false;
  }
  if (running.since_estimate.seconds() < kBatchLookSeconds) return true;
  running.since_estimate = {};
  const std::optional<double> seconds = running.run->seconds_left();
  const std::lock_guard lock(mutex_);
  if (seconds) seconds_left_[running.id] = *seconds;
  return true;
}

// After a kill it is done again, under the same ids.
void BatchRoutes::finish(const std::string& id, const char* status) const {
  WorkStore& store = serving_.store;
  const std::optional<StoredItem> item = store.find(id);
  if (!item || item->need != Need::kUnfinished) return;
  const auto file_of = [&](Track track, const std::string& role) -> Object {
    if (store.numbers(id, track).empty()) return nullptr;
    FileWriter file(store, fmt::format("{}{}{}", kFileKind, id.substr(kBatchKind.size()), role.front()));
    store.read(id, track, 0, [&](const StoredPart& part) { file.append(part.bytes); });
    return file.finish(fmt::format("{}_{}.jsonl", id, role), "batch_output")["id"];
  };
  const Object files = {{"output_file_id", file_of(Track::kResults, "output")},
                        {"error_file_id", file_of(Track::kFailures, "error")}};
  store.erase_owned_by(id);
  change_head(store, id, [&](Object& batch, Need& need) {
    batch.update(files);
    set_status(batch, status);
    need = Need::kWanted;
  });
  store.erase_prefixes(id);
  for (const Track track : {Track::kRequests, Track::kResults, Track::kFailures, Track::kPrefixFiles})
    store.erase(id, track);
  store.tidy();
}

}  // namespace millrace
