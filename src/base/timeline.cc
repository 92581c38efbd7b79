#include "base/timeline.h"

#include <fmt/format.h>

#include <cmath>

namespace millrace {

void Timeline::add_span(const std::string& track, std::string_view name, double start_seconds, double end_seconds) {
  // Rounding the ends, not the length, keeps neighbouring spans from overlapping.
  const auto start_microseconds = std::llround((start_seconds - origin_seconds_) * 1e6);
  const auto end_microseconds = std::llround((end_seconds - origin_seconds_) * 1e6);
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = tracks_.try_emplace(track, tracks_.size() + 1);
  if (is_new) {
    unwritten_ += ",\n" + fmt::format(R"({{"ph":"M","pid":1,"tid":{},"name":"thread_name","args":{{"name":"{}"}}}})",
                                      entry->second, track);
  }
  unwritten_ += ",\n" + fmt::format(R"({{"ph":"X","pid":1,"tid":{},"name":"{}","ts":{},"dur":{}}})", entry->second,
                                    name, start_microseconds, end_microseconds - start_microseconds);
}

void Timeline::flush() {
  if (!file_) return;
  std::string text;
  {
    const std::lock_guard lock(mutex_);
    text.swap(unwritten_);
  }
  file_->append(bytes_of(text));
}

void Timeline::close() {
  flush();
  if (file_) file_->append(bytes_of("]\n"));
}

}  // namespace millrace
