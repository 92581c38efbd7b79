#include "engine/text/thinking_budget.h"

#include <algorithm>

namespace millrace {

ThinkingBudget::ThinkingBudget(const Tokenizer& tokenizer, size_t tokens)
    : vocab_size_(tokenizer.vocab_size()),
      tokens_(tokens),
      closing_(encode_end_of_reasoning(tokenizer)),
      parser_(tokenizer, true) {}

std::optional<TokenId> ThinkingBudget::operator()(std::span<const TokenId> reply) {
  for (; next_length_ <= reply.size(); ++next_length_) {
    if (next_length_ > 0 && reply[next_length_ - 1] < vocab_size_) parser_.push(reply[next_length_ - 1]);
    if (next_length_ >= tokens_ && parser_.is_reasoning()) closing_starts_.push_back(next_length_);
  }
  const auto later = std::upper_bound(closing_starts_.begin(), closing_starts_.end(), reply.size());
  if (later == closing_starts_.begin() || reply.size() - later[-1] >= closing_.size()) return std::nullopt;
  return closing_[reply.size() - later[-1]];
}

}  // namespace millrace
