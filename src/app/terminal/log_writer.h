#pragma once

#include <memory>
#include <string_view>

namespace millrace {

// Writes to standard error on a thread of its own, so that a pipe that nobody reads holds nothing up.
class LogWriter {
 public:
  LogWriter();
  LogWriter(const LogWriter&) = delete;
  LogWriter& operator=(const LogWriter&) = delete;
  ~LogWriter();

  // Waits a moment for the text to be written, unless the reader has stalled. False if it is dropped, since too much
  // waits already.
  bool write(std::string_view text);

 private:
  struct Backlog;
  std::shared_ptr<Backlog> backlog_;
};

}  // namespace millrace
