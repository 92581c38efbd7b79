#pragma once

#include <map>
#include <string>

#include "base/file.h"

namespace millrace {

// The output file of `batch`, which is also its record of what is done. Results are appended as they come, and put in
// the input's order at the end.
class BatchOutput {
 public:
  static constexpr std::string_view kIdStart = "batch_req_";

  // `lines_by_id` has the input's line for each result's id. A file that holds anything else is refused, and left as
  // it is.
  BatchOutput(const std::filesystem::path& path, const std::map<std::string, size_t>& lines_by_id);

  // A request that failed has none, so that the next run tries it again.
  bool has_answer(size_t line) const;
  // What a full disk does not take waits in memory.
  void add(size_t line, std::string result);
  // If results still cannot be written, it prints them and fails.
  void finish();

 private:
  struct Place {
    uint64_t offset = 0;
    uint64_t size_bytes = 0;
    bool is_answer = false;
  };

  void read_earlier_results(const std::map<std::string, size_t>& lines_by_id);
  void write_unwritten();
  void put_in_order() const;

  std::filesystem::path path_;
  File file_;
  uint64_t end_ = 0;
  std::map<size_t, Place> places_;
  std::map<size_t, std::string> unwritten_;
};

}  // namespace millrace
