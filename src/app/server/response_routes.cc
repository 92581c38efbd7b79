#include "app/server/response_routes.h"

#include <algorithm>

#include "app/apis/stored_response.h"
#include "app/server/live_answer.h"

namespace millrace {
namespace {

// As the API lists it: with an id and a type, and a message's content in parts.
Object listed_item(const Json& stored, const std::string& fallback_id) {
  Object item = object_of(stored);
  if (!item.is_object()) item = Object::object();
  if (!item["id"].is_string()) item["id"] = fallback_id;
  if (item["type"].is_null()) item["type"] = item.contains("role") ? "message" : "item_reference";
  if (item["type"] == "message" && item["content"].is_string()) {
    const char* type = item["role"] == "assistant" ? "output_text" : "input_text";
    item["content"] = Object::array({{{"type", type}, {"text", item["content"]}}});
  }
  return item;
}

}  // namespace

struct ResponseRoutes::Request {
  explicit Request(const Serving& serving)
      : memory(serving.memory, RequestMemory::Use::kRequest),
        stored_memory(serving.memory, RequestMemory::Use::kRequest),
        protocol(make_response_protocol(serving.model)) {}

  RequestMemory::Lease memory;
  RequestMemory::Lease stored_memory;
  std::unique_ptr<ResponseProtocol> protocol;
  std::shared_ptr<Job> job;
  // Until they are stored.
  std::string input_items;
  std::string body;
};

template <typename Source>
void ResponseRoutes::read(Source& source, Request& request) const {
  read_prompt_request(source, serving_.model, request.memory, [&](const Field& body) {
    request.job = serving_.queue.prepare(request.protocol->read(body));
    if (request.job->api_request().may_be_stored) request.input_items = input_items_of(body);
    if (request.job->urgency() != Urgency::kAwaited) request.body = request_that_stands_alone(serving_.store, body);
  });
  request.stored_memory.hold(2 * (request.input_items.size() + request.body.size()));
}

StoredItem ResponseRoutes::store_background(Request& request, const std::string& owner) const {
  if (!serving_.store.tidy())
    throw HttpError(507, "the store is full of work that is not collected; delete some, or raise --store-limit");
  const StoredItem item{.id = random_id(kResponseKind), .owner = owner, .created_microseconds = unix_microseconds()};
  request.protocol->store_as(item, {});
  store_new_response(serving_.model, item, *request.protocol, std::move(request.input_items), std::move(request.body));
  return find_stored(serving_.store, kResponseKind, "response", item.id);
}

std::string ResponseRoutes::store_for(const std::string& owner, std::string_view body) {
  Request request(serving_);
  read(body, request);
  return store_background(request, owner).id;
}

int ResponseRoutes::create(HttpExchange& exchange) {
  WorkStore& store = serving_.store;
  std::optional<Request> request(std::in_place, serving_);
  read(exchange, *request);
  if (request->job->urgency() != Urgency::kAwaited) {
    const StoredItem item = store_background(*request, "");
    const bool streams = request->job->api_request().streams;
    request.reset();
    wake();
    streams ? background_.stream(exchange, item.id, 0) : send_response(exchange, store, item, "queued");
    return 200;
  }

  Job& job = *request->job;
  ResponseProtocol& protocol = *request->protocol;
  const std::shared_ptr<ReplyRecord> record = serving_.queue.record_for(job);
  // A retry is the same response.
  const StoredItem item{.id = std::string(kResponseKind) + record->name(), .created_microseconds = unix_microseconds()};
  if (job.api_request().may_be_stored) {
    protocol.store_as(item, [&] { store_final_response(store, item.id, protocol); });
    store_new_response(serving_.model, item, protocol, std::move(request->input_items));
    request->stored_memory.hold(0);
    record->belong_to(item.id);
  }
  try {
    serving_.queue.submit(request->job, record, store.keeping_with(item.id));
  } catch (const HttpError&) {
    if (!record->is_resumed()) store.erase(item.id);
    throw;
  }
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(live_, [](const auto& entry) { return entry.second.expired(); });
    live_[item.id] = request->job;
  }
  return answer_live(serving_, exchange, protocol, job);
}

std::shared_ptr<Job> ResponseRoutes::live_job(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto found = live_.find(id);
  std::shared_ptr<Job> job = found == live_.end() ? nullptr : found->second.lock();
  return job && !job->is_dropped() ? job : nullptr;
}

void ResponseRoutes::retrieve(HttpExchange& exchange, const StoredItem& item) {
  const Object head = Object::parse(item.head);
  const bool is_background = head["background"] == true;
  if (exchange.method() == "GET" && exchange.parameter("stream") == "true") {
    if (!is_background) fail("only a background response can be streamed again; send its request again instead");
    const std::optional<int32_t> after = parse_whole<int32_t>(exchange.parameter("starting_after").value_or("-1"));
    if (!after) fail("starting_after is not a whole number; give an event's sequence_number");
    background_.stream(exchange, item.id, int64_t{*after} + 1);
  } else {
    std::string status = head["status"];
    if (status == "in_progress" && is_background && !background_.has_begun(item.id)) status = "queued";
    if (status == "in_progress" && !is_background && !live_job(item.id)) status = "incomplete";
    send_response(exchange, serving_.store, item, status);
    if (!head.value("is_whole", false)) return;
  }
  // It has been collected, unless a conversation has yet to take it.
  serving_.store.update(item.id, [](StoredItem& now) {
    if (now.need == Need::kWanted && now.owner.empty()) now.need = Need::kSpare;
  });
}

void ResponseRoutes::cancel(const std::string& id) {
  bool is_left_to_background = false;
  change_head(serving_.store, id, [&](Object& head, Need& need) {
    if (head["status"] == "in_progress") head["status"] = "cancelled";
    // That thread stores what was written.
    is_left_to_background = need == Need::kUnfinished && head["model"] == serving_.model.identity;
    if (need == Need::kUnfinished && !is_left_to_background) need = Need::kWanted;
  });
  if (is_left_to_background) return wake();
  if (const std::shared_ptr<Job> job = live_job(id); job && !job->is_finished()) {
    job->fail({kCancelledStatus, "the response was cancelled; send it again"});
    job->record->erase();
  }
  if (!serving_.store.is_claimed(id)) serving_.store.erase_owned_by(id);
}

void ResponseRoutes::list_input(HttpExchange& exchange, const StoredItem& item) const {
  RequestMemory::Lease memory(serving_.memory, RequestMemory::Use::kRequest);
  std::string page;
  read_request(serving_.store.read_part(item.id, Track::kItems), {}, memory, [&](const Field& stored) {
    std::vector<Object> items;
    for (const Json& each : stored.value().items)
      items.push_back(
          listed_item(each, fmt::format("item_{}{:x}", item.id.substr(kResponseKind.size()), items.size())));
    std::ranges::reverse(items);
    page = spell(page_of(std::move(items), exchange, 20));
  });
  memory.hold(2 * page.size());
  exchange.respond(200, kJsonType, page);
}

int ResponseRoutes::serve(HttpExchange& exchange) {
  const ItemPath path(exchange.path(), kPath);
  if (path.id.empty()) {
    expect_method(exchange, "POST");
    return create(exchange);
  }
  const auto find = [&] { return find_stored(serving_.store, kResponseKind, "response", path.id); };
  const StoredItem item = find();
  if (path.action == "cancel") {
    expect_method(exchange, "POST");
    cancel(item.id);
    retrieve(exchange, find());
  } else if (path.action == "input_items") {
    expect_method(exchange, "GET");
    list_input(exchange, item);
  } else if (!path.action.empty()) {
    throw no_such_path(exchange.path());
  } else if (expect_method(exchange, "GET, DELETE") == "GET") {
    retrieve(exchange, item);
  } else {
    cancel(item.id);
    erase_stored(serving_.store, item.id);
    respond_json(exchange, {{"id", item.id}, {"object", "response.deleted"}, {"deleted", true}});
  }
  return 200;
}

}  // namespace millrace
