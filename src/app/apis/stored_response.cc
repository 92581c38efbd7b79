#include "app/apis/stored_response.h"

#include <algorithm>

#include "app/apis/resources.h"

namespace millrace {
namespace {

// The parts of Track::kItems.
constexpr int64_t kInputItems = 0;
constexpr int64_t kOutputItems = 1;

constexpr size_t kNameCharacters = 32;
// A short request could otherwise name a long item without end.
constexpr uint64_t kMaxReferredBytes = 16 * kMiB;

class ContentSink final : public AnswerSink {
 public:
  ContentSink(WorkStore& store, const std::string& id) : store_(store), id_(id) {}

  void respond(int /*status*/, std::string_view type, std::string_view body) override { send_part(type, body); }
  void send_part(std::string_view /*type*/, std::string_view bytes) override {
    store_.add(id_, {Track::kContent, parts_++, std::string(bytes)});
  }
  bool has_begun_answer() const override { return parts_ > 0; }

 private:
  WorkStore& store_;
  const std::string& id_;
  int64_t parts_ = 0;
};

}  // namespace

std::string input_items_of(const Field& body) {
  const Field input = body["input"];
  if (!input.is(Json::Type::kString)) return spaced_json(input.value());
  return fmt::format(R"([{{"role": "user", "content": "{}"}}])", escape_json(input.text()));
}

std::string request_that_stands_alone(WorkStore& store, const Field& body) {
  std::string text = R"({"input": [)";
  EarlierItems earlier(&store, [&](const Field& item) {
    text += text.ends_with('[') ? "" : ", ";
    text += spaced_json(item.value());
  });
  if (const Field previous = body["previous_response_id"]; !previous.is_null()) earlier.visit_up_to(previous.text());
  const Json input = parse_json(input_items_of(body), "the input");
  for (const Field& item : Field(input, "input").items()) earlier.visit(item);
  text += "]";
  for (const auto& [key, value] : body.members()) {
    if (key != "input" && key != "previous_response_id")
      text += fmt::format(R"(, "{}": {})", escape_json(key), spaced_json(value.value()));
  }
  return text + "}";
}

void store_new_response(const ServedModel& model, StoredItem item, ResponseProtocol& protocol, std::string input_items,
                        std::string request) {
  Object snapshot = protocol.response();
  snapshot.erase("status");
  snapshot.erase("error");
  item.head = spell({{"model", model.identity},
                     {"background", snapshot["background"]},
                     {"previous", snapshot["previous_response_id"]},
                     {"status", "in_progress"}});
  item.need = request.empty() ? Need::kWanted : Need::kUnfinished;
  const std::array<StoredPart, 3> parts = {
      {{Track::kSnapshot, 0, json_text([&](AnswerWriter& out) { protocol.write(snapshot, out); })},
       {Track::kItems, kInputItems, std::move(input_items)},
       {Track::kRequests, 0, std::move(request)}}};
  model.store->put(std::move(item), parts);
}

void store_final_response(WorkStore& store, const std::string& id, const ResponseProtocol& protocol) {
  const Object& response = protocol.response();
  store.erase(id, Track::kContent);  // Of an attempt whose client had left.
  ContentSink sink(store, id);
  AnswerWriter out(sink, AnswerWriter::Form::kJson);
  protocol.write(response, out);
  out.flush();
  const auto write_without_scores = [&](AnswerWriter& items) {
    items.value(response["output"], [&](size_t) { items.raw("[]"); });
  };
  store.add(id, {Track::kItems, kOutputItems, json_text(write_without_scores)});
  change_head(store, id, [&](Object& head, Need& need) {
    head.update({{"status", response["status"]},
                 {"is_whole", true},
                 {"usage", response["usage"]},
                 {"ended_microseconds", unix_microseconds()}});
    if (!response["error"].is_null()) head["error"] = response["error"]["message"];
    need = response["background"] == true ? Need::kWanted : Need::kSpare;
  });
  store.erase(id, Track::kRequests);
}

void send_response(HttpExchange& exchange, WorkStore& store, const StoredItem& item, std::string_view status) {
  const Object head = Object::parse(item.head);
  if (head.value("is_whole", false)) return send_stored(exchange, store, item.id, kJsonType);
  const std::string snapshot = store.read_part(item.id, Track::kSnapshot);
  if (snapshot.empty()) throw not_stored("response", item.id);
  const Object error = head.contains("error") ? Object{{"code", "server_error"}, {"message", head["error"]}} : Object();
  exchange.respond(200, kJsonType,
                   fmt::format(R"({{"status":"{}","error":{},{})", status, spell(error), snapshot.substr(1)));
}

void EarlierItems::visit_up_to(const std::string& response_id) {
  std::vector<std::string> chain;
  for (Object id = response_id; id.is_string();) {
    chain.push_back(id);
    const bool may_exist = store_ != nullptr && chain.back().starts_with(kResponseKind);
    const std::optional<StoredItem> item = may_exist ? store_->find(chain.back()) : std::nullopt;
    if (!item) {
      throw HttpError(400,
                      fmt::format("the earlier response {} is not stored; send the whole input", quote(chain.back())),
                      "previous_response_not_found");
    }
    const Object head = Object::parse(item->head);
    if (!head.value("is_whole", false))
      fail("the earlier response {} has not ended, or was cut off; wait for it, or send the whole input",
           quote(item->id));
    store_->mark_used(*item);
    id = head["previous"];
  }
  std::ranges::reverse(chain);
  for (const std::string& id : chain) {
    for (const int64_t part : {kInputItems, kOutputItems}) {
      const Json items = parse_json(store_->read_part(id, Track::kItems, part), "the earlier response");
      for (const Field& item : Field(items, id).items()) visit(item);
    }
  }
}

void EarlierItems::visit(const Field& item) {
  const std::string& type = item["type"].text();
  if (type != "item_reference" && !(type.empty() && item["role"].is_null() && item.has("id"))) return take_(item);
  const std::string& id = item["id"].required().text();
  const std::string response_id = std::string(kResponseKind) + id.substr(id.find('_') + 1, kNameCharacters);
  const std::optional<StoredItem> response = store_ != nullptr ? store_->find(response_id) : std::nullopt;
  const std::string output = response ? store_->read_part(response_id, Track::kItems, kOutputItems) : "";
  if ((referred_bytes_ += output.size()) > kMaxReferredBytes)
    fail("the references lead to more than {}; send the items themselves", format_bytes(kMaxReferredBytes));
  const Json items = output.empty() ? Json() : parse_json(output, "the earlier response");
  const auto found = std::ranges::find(items.items, id, [](const Json& each) { return each["id"].text; });
  if (found == items.items.end())
    fail("{} names {}, which is not stored; send the item itself", item.path(), quote(id));
  store_->mark_used(*response);
  take_(Field(*found, id));
}

}  // namespace millrace
