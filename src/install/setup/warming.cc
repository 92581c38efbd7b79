#include "install/setup/warming.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace millrace {
namespace {

constexpr uint64_t kMaxTraceBytes = 2 * kGiB;
constexpr size_t kMaxLineBytes = 64 * kKiB;

bool count_line(std::string_view line, UsageCounts& counts) {
  if (line.size() > kMaxLineBytes) return false;
  const auto json = nlohmann::json::parse(line, nullptr, false);
  const auto is_below = [](const nlohmann::json& number, size_t limit) {
    return number.is_number_unsigned() && number.get<uint64_t>() < limit;
  };
  if (!json.contains("layer") || !json.contains("experts")) return false;
  if (!is_below(json["layer"], counts.layers()) || !json["experts"].is_array()) return false;
  for (const nlohmann::json& expert : json["experts"]) {
    if (!is_below(expert, counts.experts())) return false;
    counts.add(json["layer"].get<size_t>(), expert.get<size_t>(), 1);
  }
  return true;
}

}  // namespace

void count_trace(const std::filesystem::path& path, UsageCounts& counts) {
  const std::string text = read_text_file(path, kMaxTraceBytes);
  for (size_t start = 0, number = 1; start < text.size(); ++number) {
    const size_t end = std::min(text.find('\n', start), text.size());
    const std::string_view line = std::string_view(text).substr(start, end - start);
    start = end + 1;
    if (line.find_first_not_of(" \t\r") == line.npos || count_line(line, counts)) continue;
    // A run that was killed leaves half a line.
    if (end == text.size() && number > 1) return;
    fail("line {} of {} is not a route of this model; give a file that run --router-trace wrote", number,
         quote_path(path));
  }
}

std::vector<RankedExpert> rank_missing_experts(const DownloadingMap& map, const UsageCounts& counts) {
  std::vector<RankedExpert> ranked;
  for (const ExpertId id : map.missing_experts()) {
    if (const uint64_t uses = counts.at(id.layer, id.expert); uses > 0) ranked.push_back({id, uses});
  }
  std::sort(ranked.begin(), ranked.end(), [](const RankedExpert& a, const RankedExpert& b) {
    return std::pair(b.uses, a.id) < std::pair(a.uses, b.id);
  });
  return ranked;
}

void fetch_experts(const StoredModel& model, std::span<const RankedExpert> experts, Background& background,
                   const ByteProgress& progress) {
  ExpertFetcher& fetcher = model.downloads->fetcher();
  const uint64_t expert_bytes = expert_layout(model.config.moe).size_bytes;
  std::atomic<uint64_t> done_bytes = 0;
  const auto fetch_one = [&](size_t index, const Cancellation& cancellation) {
    std::vector<std::byte> bytes(expert_bytes);
    fetcher.download(experts[index].id, bytes, cancellation);
    fetcher.kept().keep(experts[index].id, bytes);
    done_bytes += expert_bytes;
  };
  background.for_each(experts.size(), fetch_one, [&] {
    for (const std::string& line : fetcher.take_notices()) background.notice()(line);
    if (progress) progress(done_bytes, experts.size() * expert_bytes);
  });
}

}  // namespace millrace
