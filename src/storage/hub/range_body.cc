#include "storage/hub/range_body.h"

#include <algorithm>

#include "base/parsing.h"
#include "storage/hub/setback.h"

namespace millrace {
namespace {

// Skipping to an offset can cost gigabytes, and another of a CDN's servers may do better.
constexpr size_t kIgnoredRangeRetries = 2;

}  // namespace

std::string RangeBody::missing_range() const { return fmt::format("{}-{}", next_, end_ - 1); }

void RangeBody::begin(const HttpResponse& response) {
  const std::string encoding = lower_case(response.header("content-encoding"));
  if (!encoding.empty() && encoding != "identity") {
    fail("{} compresses {} though asked not to; use another HF_ENDPOINT or proxy", response.url.server,
         quote(file_.path));
  }
  if (response.status == 206) {
    begin_part(response);
  } else if (response.status == 200) {
    begin_whole(response);
  } else {
    throw RetryableError(RetryableError::Kind::kTransient,
                         fmt::format("{} answered {}", response.url.server, response.status));
  }
}

void RangeBody::begin_part(const HttpResponse& response) {
  const std::string range = response.header("content-range");
  const auto first = number_after(range, "bytes "), last = number_after(range, "-"), total = number_after(range, "/");
  if (total && *total != file_.size_bytes) fail_for_size(response, std::to_string(*total));
  const std::optional<uint64_t> length = parse_whole(response.header("content-length"));
  // A server may send less than was asked for, if it says so.
  if (!total || !last || first != next_ || *last < next_ || *last >= end_ || (length && *length != *last + 1 - next_)) {
    throw RetryableError(RetryableError::Kind::kTransient, fmt::format("{} sent the wrong range", response.url.server));
  }
  body_next_ = next_;
  body_end_ = *last + 1;
  ignored_ranges_ = 0;
}

void RangeBody::begin_whole(const HttpResponse& response) {
  const std::optional<uint64_t> length = parse_whole(response.header("content-length"));
  if (length && *length != file_.size_bytes) fail_for_size(response, std::to_string(*length));
  if (next_ > 0) {
    const std::string cause = fmt::format("{} ignores ranges", response.url.server);
    if (ignored_ranges_++ < kIgnoredRangeRetries) throw RetryableError(RetryableError::Kind::kIgnoredRange, cause);
    client_.tell(cause + "; reading from the start of the file, which is slow");
  }
  body_next_ = 0;
  body_end_ = end_;
}

bool RangeBody::take(std::span<const std::byte> bytes) {
  const uint64_t start = body_next_;
  body_next_ += bytes.size();
  const uint64_t useful_end = std::min(body_next_, body_end_);
  if (useful_end > next_) {
    sink_(bytes.subspan(next_ - start, useful_end - next_));
    next_ = useful_end;
  }
  // Hanging up at the very end would lose a connection that can be used again.
  return body_next_ <= body_end_;
}

void RangeBody::fail_for_size(const HttpResponse& response, const std::string& served_bytes) const {
  fail("{} has {} bytes on {}, not the expected {}; check the revision and HF_ENDPOINT", quote(file_.path),
       served_bytes, response.url.server, file_.size_bytes);
}

}  // namespace millrace
