#include "app/apis/resources.h"

#include <algorithm>

namespace millrace {
namespace {

constexpr size_t kMaxPageItems = 10'000;

}  // namespace

std::string_view expect_method(HttpExchange& exchange, std::string_view methods) {
  const std::string_view method = exchange.method() == "HEAD" ? "GET" : exchange.method();
  if (std::ranges::count(split_list(methods), method) > 0) return method;
  exchange.add_header("Allow", methods);
  throw HttpError(
      405, fmt::format("{} does not take {}; use {}", quote(exchange.path()), quote(exchange.method()), methods));
}

void respond_json(HttpExchange& exchange, const Object& value) { exchange.respond(200, kJsonType, spell(value)); }

ItemPath::ItemPath(std::string_view path, std::string_view collection) {
  path.remove_prefix(std::min(path.size(), collection.size() + 1));
  id = path.substr(0, path.find('/'));
  action = path.substr(std::min(path.size(), id.size() + 1));
}

HttpError not_stored(std::string_view what, std::string_view id) {
  return {404,
          fmt::format("no {} {} is stored; check the id, and whether it was deleted or has expired", what, quote(id))};
}

HttpError no_such_path(std::string_view path) {
  return {404, fmt::format("there is no {}; use /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages",
                           quote(path))};
}

StoredItem find_stored(WorkStore& store, std::string_view kind, std::string_view what, const std::string& id) {
  std::optional<StoredItem> item = id.starts_with(kind) ? store.find(id) : std::nullopt;
  if (!item || item->head.empty()) throw not_stored(what, id);
  return std::move(*item);
}

void erase_stored(WorkStore& store, const std::string& id) {
  if (!store.erase(id))
    throw HttpError(507,
                    "the disk has not deleted it yet; free some space, and close any program that reads the store");
}

bool change_head(WorkStore& store, std::string_view id, const std::function<void(Object& head, Need& need)>& change) {
  return store.update(id, [&](StoredItem& item) {
    Object head = Object::parse(item.head);
    change(head, item.need);
    item.head = spell(head);
  });
}

void send_stored(HttpExchange& exchange, WorkStore& store, std::string_view id, std::string_view content_type) {
  if (exchange.method() != "HEAD")
    store.read(id, Track::kContent, 0, [&](const StoredPart& part) { exchange.send_part(content_type, part.bytes); });
  if (!exchange.has_begun_answer()) exchange.respond(200, content_type, "");
  // What was sent must not pass for the whole.
  if (!store.find(id)) throw Disconnected();
}

Object page_of(std::vector<Object> newest_first, const HttpExchange& exchange, size_t usual_limit) {
  const std::string_view order = exchange.parameter("order").value_or("desc");
  if (order != "asc" && order != "desc") fail("order is {}; use asc or desc", quote(order));
  if (order == "asc") std::ranges::reverse(newest_first);
  size_t limit = usual_limit;
  if (const auto given = exchange.parameter("limit")) limit = parse_whole<size_t>(*given).value_or(0);
  if (limit == 0 || limit > kMaxPageItems) fail("limit is not from 1 to {}; give a whole number", kMaxPageItems);

  auto next = newest_first.begin();
  if (const auto after = exchange.parameter("after")) {
    const Object last = *after;
    const auto follows = [&](const Object& item) { return order == "asc" ? item["id"] > last : item["id"] < last; };
    next = std::ranges::find_if(newest_first, [&](const Object& item) { return item["id"] == last; });
    // One that was deleted meanwhile had an ordered_id().
    next = next != newest_first.end() ? next + 1 : std::ranges::find_if(newest_first, follows);
  }
  Object data = Object::array();
  while (next != newest_first.end() && data.size() < limit) data.push_back(std::move(*next++));
  return {{"object", "list"},
          {"first_id", data.empty() ? Object() : data.front()["id"]},
          {"last_id", data.empty() ? Object() : data.back()["id"]},
          {"has_more", next != newest_first.end()},
          {"data", std::move(data)}};
}

}  // namespace millrace
