#include "app/cli/batch_output.h"

#include <sys/stat.h>

#include <fstream>

#include "app/terminal/console.h"
#include "base/disk_access.h"
#include "base/units.h"
#include "engine/text/json.h"

namespace millrace {
namespace {

constexpr std::string_view kResultStart = R"({"id":")";

bool is_answer(std::string_view result) { return trimmed(result).ends_with(R"("error":null})"); }

File open_results(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!is_absent(path) && !std::filesystem::is_regular_file(path, ignored))
    fail("{} is not a plain file; give --out one, so that the batch can go on after a kill", quote_path(path));
  File file = is_absent(path) ? File::create(path) : File::open_for_writing(path);
  if (try_lock(file.descriptor(), LockKind::kExclusive).is_refused)
    fail("another batch is writing {}; wait for it, or choose another --out", quote_path(path));
  return file;
}

}  // namespace

BatchOutput::BatchOutput(const std::filesystem::path& path, const std::map<std::string, size_t>& lines_by_id)
    : path_(path), file_(open_results(path)) {
  read_earlier_results(lines_by_id);
}

void BatchOutput::read_earlier_results(const std::map<std::string, size_t>& lines_by_id) {
  std::ifstream stream(path_, std::ios::binary);
  if (!stream) fail("cannot read {}; check its permissions", quote_path(path_));
  const std::string usual_start = std::string(kResultStart) + std::string(kIdStart);
  size_t number = 0;
  for (std::string line; std::getline(stream, line); end_ += line.size() + 1) {
    ++number;
    const std::string_view text = trimmed(std::string_view(line).substr(byte_order_mark_bytes(line)));
    if (text.empty()) continue;
    // What a kill or a power cut left of a result.
    const bool is_torn = text.front() == '\0' || usual_start.starts_with(text.substr(0, usual_start.size()));
    if (stream.eof() && is_torn && !is_json(text)) break;
    const std::string_view rest = text.substr(std::min(text.size(), kResultStart.size()));
    const auto known = lines_by_id.find(std::string(rest.substr(0, rest.find('"'))));
    // Its request has been mended or taken out since.
    if (known == lines_by_id.end() && text.starts_with(usual_start) && !is_answer(text)) continue;
    if (!text.starts_with(kResultStart) || known == lines_by_id.end()) {
      fail("line {} of {} is no result of this input and these options; take that line out, or choose another --out",
           number, quote_path(path_));
    }
    places_[known->second] = {end_ + static_cast<uint64_t>(text.data() - line.data()), text.size(), is_answer(text)};
  }
  if (end_ > file_.size_bytes()) file_.write_at(end_ - 1, bytes_of("\n"));
  file_.resize(end_);
}

bool BatchOutput::has_answer(size_t line) const { return places_.contains(line) && places_.at(line).is_answer; }

void BatchOutput::write_unwritten() {
  for (; !unwritten_.empty(); unwritten_.erase(unwritten_.begin())) {
    const auto& [line, result] = *unwritten_.begin();
    file_.resize(end_);  // A failed write may have left a part.
    file_.write_at(end_, bytes_of(result));
    file_.sync();
    places_[line] = {end_, result.size() - 1, is_answer(result)};
    end_ += result.size();
  }
}

void BatchOutput::add(size_t line, std::string result) {
  const bool had_failed = !unwritten_.empty();
  unwritten_[line] = std::move(result);
  try {
    write_unwritten();
  } catch (const Error& error) {
    if (!had_failed) console().note(fmt::format("results wait in memory: {}", error.what()));
  }
}

void BatchOutput::put_in_order() const {
  uint64_t offset = 0;
  const auto follows = [&](const auto& entry) {
    return entry.second.offset == std::exchange(offset, offset + entry.second.size_bytes + 1);
  };
  if (std::all_of(places_.begin(), places_.end(), follows) && offset == end_) return;

  const File source = File::open(path_);
  PendingFile ordered(system_disk(), real_path(path_), unique_partial_path(real_path(path_)),
                      PendingFile::Readers::kOwner);
  offset = 0;
  for (const auto& [line, place] : places_) {
    std::string result(place.size_bytes + 1, '\n');
    source.read_at(place.offset, std::as_writable_bytes(std::span(result).first(place.size_bytes)));
    ordered.write(std::exchange(offset, offset + result.size()), bytes_of(result));
  }
  struct stat status {};
  if (::fstat(source.descriptor(), &status) == 0) ::fchmod(ordered.file().descriptor(), status.st_mode & 0777);
  ordered.sync();
  ordered.publish();
}

void BatchOutput::finish() {
  try {
    write_unwritten();
  } catch (const Error&) {
    for (const auto& [line, result] : unwritten_) console().print(result);
    console().note("the results that the file lacks were printed");
    throw;
  }
  try {
    put_in_order();
  } catch (const Error& error) {
    console().note(fmt::format("the results stay in the order in which they ended: {}", error.what()));
  }
}

}  // namespace millrace
