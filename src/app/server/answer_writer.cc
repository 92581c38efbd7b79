#include "app/server/answer_writer.h"

#include <nlohmann/json.hpp>

#include "engine/text/utf8.h"

namespace millrace {
namespace {

constexpr size_t kPieceBytes = 32 * kKiB;
// Escapes make it up to six times as long.
constexpr size_t kStringSliceBytes = 4 * kKiB;

}  // namespace

// No JSON text gives a binary value.
Object AnswerWriter::gap(size_t number) { return Object::binary({}, number); }

// Events are in ASCII, since some clients split lines at U+2028 and its like.
std::string AnswerWriter::spelled(const Object& scalar) const {
  return scalar.dump(-1, ' ', form_ == Form::kEvents, Object::error_handler_t::replace);
}

void AnswerWriter::value(const Object& value, const Fill& fill) {
  if (value.is_binary()) return fill(value.get_binary().subtype());
  if (value.is_string()) return string(value.get_ref<const std::string&>());
  if (value.is_array()) return list(value.size(), [&](size_t index) { this->value(value[index], fill); });
  if (!value.is_object()) return raw(spelled(value));
  raw("{");
  for (auto member = value.begin(); member != value.end(); ++member) {
    if (member != value.begin()) raw(",");
    string(member.key());
    raw(":");
    this->value(*member, fill);
  }
  raw("}");
}

void AnswerWriter::list(size_t count, const std::function<void(size_t index)>& write_item) {
  raw("[");
  for (size_t index = 0; index < count; ++index) {
    if (index > 0) raw(",");
    write_item(index);
  }
  raw("]");
}

void AnswerWriter::string(std::string_view text) {
  raw("\"");
  escaped(text);
  raw("\"");
}

void AnswerWriter::escaped(std::string_view text) {
  const auto is_plain = [](char byte) { return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\'; };
  while (!text.empty()) {
    size_t end = std::min(text.size(), kStringSliceBytes);
    // A character has at most three further bytes.
    while (end < std::min(text.size(), kStringSliceBytes + 3) && (text[end] & 0xc0) == 0x80) ++end;
    const std::string_view slice = text.substr(0, end);
    text.remove_prefix(end);
    if (std::all_of(slice.begin(), slice.end(), is_plain)) {
      raw(slice);
    } else {
      const std::string quoted = spelled(std::string(slice));
      raw(std::string_view(quoted).substr(1, quoted.size() - 2));
    }
  }
}

void AnswerWriter::decoded(const Tokenizer& tokenizer, std::span<const TokenId> ids, std::string_view rest) {
  raw("\"");
  Utf8Stream stream;
  for (const TokenId id : ids) {
    if (id < tokenizer.vocab_size()) escaped(stream.push(tokenizer.bytes_of(id)));
  }
  escaped(stream.finish());
  escaped(rest);
  raw("\"");
}

void AnswerWriter::data_event(const Object& value, const Fill& fill) {
  raw("data: ");
  this->value(value, fill);
  raw("\n\n");
}

void AnswerWriter::named_event(const Object& value, const Fill& fill) {
  raw(fmt::format("event: {}\n", value.at("type").get_ref<const std::string&>()));
  data_event(value, fill);
}

void AnswerWriter::raw(std::string_view bytes) {
  if (piece_.size() >= kPieceBytes) {
    exchange_.send_part(form_ == Form::kEvents ? kEventsType : kJsonType, piece_);
    piece_.clear();
  }
  piece_ += bytes;
  written_bytes_ += bytes.size();
}

void AnswerWriter::flush() {
  if (form_ == Form::kJson && !exchange_.has_begun_answer()) {
    exchange_.respond(200, kJsonType, piece_);
  } else {
    exchange_.send_part(form_ == Form::kEvents ? kEventsType : kJsonType, piece_);
  }
  piece_.clear();
}

}  // namespace millrace
