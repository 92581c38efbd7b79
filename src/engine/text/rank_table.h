#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace millrace {

// The ordinary tokens of a tiktoken file. A token's id is its rank: the lower, the earlier it merges.
class RankTable {
 public:
  static RankTable load(const std::filesystem::path& path);

  size_t size() const { return offsets_.size() - 1; }
  std::string_view bytes_of(TokenId id) const {
    return std::string_view(bytes_).substr(offsets_[id], offsets_[id + 1] - offsets_[id]);
  }
  std::optional<TokenId> find(std::string_view bytes) const;

  // Appends the byte-pair encoding of `piece`, in O(n log n).
  void encode_piece(std::string_view piece, std::vector<TokenId>& ids) const;

 private:
  explicit RankTable(size_t most_tokens);

  // Returns what is wrong with the line, if anything.
  std::optional<std::string> add_line(std::string_view line);
  // The slot that holds these bytes, or the empty one where they belong.
  size_t slot_of(std::string_view bytes) const;

  std::string bytes_;
  std::vector<uint32_t> offsets_ = {0};
  // Open addressing, at most half full: unlike a map of strings, it is built without an allocation for each token.
  std::vector<TokenId> slots_;
};

}  // namespace millrace
