#pragma once

#include <cstdint>
#include <string>

#include "storage/hub/hub_client.h"

namespace millrace {

// Gathers one range of a file from as many responses as it takes, and checks that each holds what it should.
class RangeBody : public BodyReader {
 public:
  RangeBody(HubClient& client, const RemoteFile& file, uint64_t offset, uint64_t size_bytes, const ByteSink& sink)
      : client_(client), file_(file), sink_(sink), next_(offset), end_(offset + size_bytes) {}

  uint64_t next_offset() const { return next_; }
  bool complete() const { return next_ == end_; }
  // What is still missing, as "first-last".
  std::string missing_range() const;

  void begin(const HttpResponse& response) override;
  bool take(std::span<const std::byte> bytes) override;

  // For a server that has a file of another size.
  [[noreturn]] void fail_for_size(const HttpResponse& response, const std::string& served_bytes) const;

 private:
  void begin_part(const HttpResponse& response);
  void begin_whole(const HttpResponse& response);

  HubClient& client_;
  const RemoteFile& file_;
  const ByteSink& sink_;
  uint64_t next_;
  const uint64_t end_;
  // Offsets in the file: of the present body's next byte, and of the end of its useful part.
  uint64_t body_next_ = 0;
  uint64_t body_end_ = 0;
  size_t ignored_ranges_ = 0;
};

}  // namespace millrace
