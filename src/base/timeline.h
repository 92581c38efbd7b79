#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "base/file.h"
#include "base/stopwatch.h"

namespace millrace {

// Spans of time on named tracks, in the Trace Event format that Perfetto opens. The format allows a file to lack its
// closing bracket, so one that a kill cuts short opens too.
class Timeline {
 public:
  // Spans may be added before there is a file.
  void set_file(File file) { file_ = std::move(file); }

  // Thread-safe, and never waits for the disk. Times are from now_seconds(). A track's spans nest or are apart.
  // Names are the program's own, with nothing that JSON would have to escape.
  void add_span(const std::string& track, std::string_view name, double start_seconds, double end_seconds);

  // These write what was added, from one thread. Without a file they keep it.
  void flush();
  void close();

 private:
  std::optional<File> file_;
  double origin_seconds_ = now_seconds();

  std::mutex mutex_;
  std::map<std::string, size_t> tracks_;
  std::string unwritten_ = R"([{"ph":"M","pid":1,"name":"process_name","args":{"name":"millrace"}})";
};

}  // namespace millrace
