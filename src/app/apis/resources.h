// Answers about things that have a path: methods, stored items and lists of them.
#pragma once

#include <nlohmann/json.hpp>

#include "app/apis/protocol.h"

namespace millrace {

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

}  // namespace millrace
