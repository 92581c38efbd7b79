#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/file.h"

namespace millrace {

// A shard whose bytes lie in other files, or only some of them do.
class LooseShard final : public ByteSource {
 public:
  // All of one file.
  struct Piece {
    uint64_t offset = 0;
    uint64_t size_bytes = 0;
    std::filesystem::path path;
    std::shared_ptr<const File> file;  // If null, each read opens the path: there can be 80,000 of them.

    uint64_t end() const { return offset + size_bytes; }
  };

  // `head` is the shard's first bytes, and may be empty. The pieces come after it and do not overlap. `name` is for
  // messages.
  LooseShard(std::filesystem::path name, uint64_t size_bytes, std::string head, std::vector<Piece> pieces);

  uint64_t size_bytes() const override { return size_bytes_; }
  bool holds(uint64_t offset, uint64_t size_bytes) const override { return held_end(offset) >= offset + size_bytes; }
  void read(uint64_t offset, std::span<std::byte> destination) const override;
  std::optional<FilePlace> place_of(uint64_t offset) const override;

  const std::string& head() const { return head_; }
  // In ascending order.
  const std::vector<Piece>& pieces() const { return pieces_; }
  // Where the first gap at or after `offset` begins.
  uint64_t held_end(uint64_t offset) const;

 private:
  // The index of the piece with this byte.
  std::optional<size_t> piece_at(uint64_t offset) const;

  std::filesystem::path name_;
  uint64_t size_bytes_;
  std::string head_;
  std::vector<Piece> pieces_;
  std::vector<uint64_t> run_ends_;  // For each piece, its held_end().
};

}  // namespace millrace
