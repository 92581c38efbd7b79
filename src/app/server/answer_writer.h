#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <span>

#include "app/server/http_server.h"
#include "engine/text/tokenizer.h"

namespace millrace {

using Object = nlohmann::ordered_json;

// Sends an answer's JSON in pieces as it is spelled. Logprobs take hundreds of times more memory as a tree or a text
// than as numbers, so a value has a gap for what may be large, which is filled when the writer gets there.
class AnswerWriter {
 public:
  // What a writer holds at most, with the copy that is being sent.
  static constexpr uint64_t kMostHeldBytes = 192 * kKiB;

  enum class Form : uint8_t { kJson, kEvents };
  // Writes one value in place of gap(number).
  using Fill = std::function<void(size_t number)>;

  static Object gap(size_t number = 0);

  AnswerWriter(HttpExchange& exchange, Form form) : exchange_(exchange), form_(form) {}

  void value(const Object& value, const Fill& fill = {});
  void list(size_t count, const std::function<void(size_t index)>& write_item);
  // One string: the text of the ids, without those that the tokenizer lacks, and then `rest`.
  void decoded(const Tokenizer& tokenizer, std::span<const TokenId> ids, std::string_view rest = {});

  void data_event(const Object& value, const Fill& fill = {});
  // Named by its "type".
  void named_event(const Object& value, const Fill& fill = {});
  void raw(std::string_view bytes);

  // Of all that was written, sent or not.
  uint64_t written_bytes() const { return written_bytes_; }
  // Sends the events so far, or the end of the JSON.
  void flush();

 private:
  void string(std::string_view text);
  void escaped(std::string_view text);
  std::string spelled(const Object& scalar) const;

  HttpExchange& exchange_;
  Form form_;
  std::string piece_;
  uint64_t written_bytes_ = 0;
};

}  // namespace millrace
