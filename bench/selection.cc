// What choosing the positions costs one row in one of K3.1's layers, as the context grows.
#include <cmath>

#include "base/random.h"
#include "base/stopwatch.h"
#include "benchmarks.h"
#include "engine/processors.h"

namespace millrace {

void report_selection(std::string_view device) {
  constexpr size_t kMostPositions = 1'000'000;
  constexpr size_t kSelectionRounds = 9;
  const ModelConfig config = released_config(ModelFamily::kK31Pro);
  const IndexerConfig& indexer = *config.indexer;
  const size_t entry_width = config.mla.latent_width + config.mla.shared_key_width;
  const Processors processors = open_processors(DeviceOptions{device}, Cancellation::never());
  Backend& backend = *processors.main;

  Random random(1);
  std::vector<std::unique_ptr<Buffer>> buffers;
  const auto random_rows = [&](size_t count, size_t width) {
    std::vector<float> values(count * width);
    for (float& value : values) value = static_cast<float>(2 * random.uniform() - 1);
    std::byte* address = buffers.emplace_back(backend.allocate(values.size() * sizeof(float)))->address();
    backend.upload(std::as_bytes(std::span(values)), address);
    return Rows::dense(address, count, width);
  };
  std::vector<float*> key_pages;
  std::vector<float*> entry_pages;
  for (size_t first = 0; first < kMostPositions; first += kPagePositions) {
    key_pages.push_back(random_rows(kPagePositions, indexer.head_width).data);
    entry_pages.push_back(random_rows(kPagePositions, entry_width).data);
  }
  const IndexQueries index{random_rows(1, indexer.heads * indexer.head_width), random_rows(1, indexer.heads)};
  const Rows scores = random_rows(1, kMostPositions);
  const Rows chosen = random_rows(1, indexer.chosen_positions * entry_width);
  const auto best_seconds = [&](const auto& work) {
    double best = INFINITY;
    for (size_t round = 0; round < kSelectionRounds; ++round) {
      const Stopwatch time;
      work();
      backend.finish();
      best = std::min(best, time.seconds());
    }
    return best;
  };

  fmt::print("One row's selection in one layer on {}; random keys, the best of {} rounds\n", backend.description(),
             kSelectionRounds);
  for (size_t positions = 10'000; positions <= kMostPositions; positions *= 10) {
    const size_t pages = divide_up(positions, kPagePositions);
    const AttentionContext keys{std::span(key_pages).first(pages), positions};
    const AttentionContext entries{std::span(entry_pages).first(pages), positions};
    const double scoring = best_seconds([&] { backend.score_positions(index, {&keys, 1}, scores); });
    const double choosing = best_seconds([&] { backend.gather_best(scores, {&entries, 1}, entry_width, chosen); });
    fmt::print("  {} positions: scoring {:.2f} ms, choosing {:.2f} ms; {:.1f} ns a position\n", positions,
               scoring * 1e3, choosing * 1e3, (scoring + choosing) * 1e9 / static_cast<double>(positions));
  }
}

}  // namespace millrace
