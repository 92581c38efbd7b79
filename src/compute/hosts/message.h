// What hosts say to each other. All run one release on little-endian machines, so values travel as they lie in memory.
#pragma once

#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "base/require.h"
#include "base/units.h"

namespace millrace {

// The first three mean the same in every release, so that another one can be told apart.
enum class Topic : uint8_t {
  kHello,
  kGoodbye,
  kFailure,
  kReadFailure,
  kAnswer,

  // Questions of the first host, each of which gets an answer.
  kDescribe,
  kMeasure,
  kSendBytes,
  kDiagnose,
  kKeepExpert,
  kDropExpert,
  kHoldTile,
  kStart,
  kRest,  // Gives back what kHoldTile and kStart took.

  // A pass.
  kBeginPass,
  kRequest,
  kReadAhead,
  kInput,  // It gets kResults, and then an answer.
  kResults,
  kMultiply,
  kEndPass,
};

struct MessageHead {
  Topic topic = Topic::kHello;
  uint32_t turn = 0;  // See Network::begin_turn().
};

// Every field begins at a multiple of 8 bytes.
class Message {
 public:
  explicit Message(Topic topic) { put(MessageHead{topic}); }

  template <typename Value>
  Message& put(const Value& value) {
    static_assert(std::is_trivially_copyable_v<Value>);
    std::memcpy(grow(sizeof value), &value, sizeof value);
    return *this;
  }
  // For the caller to fill, before it adds more.
  template <typename Value>
  std::span<Value> add_list(size_t count) {
    put<uint64_t>(count);
    return {reinterpret_cast<Value*>(grow(count * sizeof(Value))), count};
  }
  template <typename List>
  Message& put_list(const List& list) {
    std::copy(list.begin(), list.end(), add_list<typename List::value_type>(list.size()).begin());
    return *this;
  }

  size_t size_bytes() const { return bytes_.size(); }
  std::vector<std::byte> seal(uint32_t turn) && {
    reinterpret_cast<MessageHead*>(bytes_.data())->turn = turn;
    return std::move(bytes_);
  }

 private:
  std::byte* grow(size_t size_bytes) {
    const size_t start = bytes_.size();
    bytes_.resize(start + round_up(size_bytes, 8));
    return bytes_.data() + start;
  }

  std::vector<std::byte> bytes_;
};

// Its lists live as long as it does.
class Received {
 public:
  Received(size_t sender, std::vector<std::byte> bytes) : from(sender), bytes_(std::move(bytes)) {
    head = take<MessageHead>();
  }

  template <typename Value>
  Value take() {
    return *reinterpret_cast<const Value*>(advance(sizeof(Value)));
  }
  template <typename Value>
  std::span<const Value> take_list() {
    const auto count = static_cast<size_t>(take<uint64_t>());
    return {reinterpret_cast<const Value*>(advance(count * sizeof(Value))), count};
  }
  template <typename List>
  List take_copy() {
    const auto list = take_list<typename List::value_type>();
    return List(list.begin(), list.end());
  }
  size_t size_bytes() const { return bytes_.size(); }

  size_t from;
  MessageHead head;

 private:
  const std::byte* advance(size_t size_bytes) {
    require(size_bytes <= bytes_.size() - position_, "a message has its fields");
    position_ += round_up(size_bytes, 8);
    return bytes_.data() + position_ - round_up(size_bytes, 8);
  }

  std::vector<std::byte> bytes_;
  size_t position_ = 0;
};

}  // namespace millrace
