// A response as the store holds it.
#pragma once

#include "app/apis/protocol.h"

namespace millrace {

// A request's own input, as a list of items.
std::string input_items_of(const Field& body);

// The same request with the items themselves in place of what it names, which may be deleted before it has ended.
std::string request_that_stands_alone(WorkStore& store, const Field& body);

// Stores a response that the protocol has just read. `request` is the body of one that runs in the background.
void store_new_response(const ServedModel& model, StoredItem item, ResponseProtocol& protocol, std::string input_items,
                        std::string request = {});
// Once the protocol has ended it.
void store_final_response(WorkStore& store, const std::string& id, const ResponseProtocol& protocol);

// `status` is for a response that is not final.
void send_response(HttpExchange& exchange, WorkStore& store, const StoredItem& item, std::string_view status);

// Finds the items that a request names in place of sending them. One that is not stored is an HttpError.
class EarlierItems {
 public:
  EarlierItems(WorkStore* store, std::function<void(const Field& item)> take) : store_(store), take_(std::move(take)) {}

  // The input and the output of that response, after those of all before it.
  void visit_up_to(const std::string& response_id);
  // The item itself, or the one that it refers to.
  void visit(const Field& item);

 private:
  WorkStore* store_;
  std::function<void(const Field& item)> take_;
  uint64_t referred_bytes_ = 0;
};

}  // namespace millrace
