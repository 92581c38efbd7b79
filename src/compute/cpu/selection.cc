// Sparse attention's choice of positions, on the CPU.
#include <algorithm>
#include <array>

#include "compute/cpu/cpu_backend.h"

namespace millrace {
namespace {

constexpr size_t kTaskPages = 8;
constexpr size_t kTaskEntries = 128;

// Heads go a chain at a time, since that is the order of their sum.
void score_pages(const Kernels& kernels, Rows queries, const float* head_weights, const AttentionContext& keys,
                 size_t first_position, float* scores, HostMemory& scratch) {
  const size_t packed_count = packed_floats(arithmetic::kChainTerms, queries.width);
  scratch.reserve((packed_count + (arithmetic::kChainTerms + 1) * kPagePositions) * sizeof(float));
  auto* const packed = scratch.as<float>();
  float* const chains = packed + packed_count;
  const size_t end = std::min(keys.positions, first_position + kTaskPages * kPagePositions);
  std::fill(scores + first_position, scores + end, 0.0F);
  for (size_t first_head = 0; first_head < queries.count; first_head += arithmetic::kChainTerms) {
    const size_t heads = std::min(arithmetic::kChainTerms, queries.count - first_head);
    kernels.pack(queries.rows(first_head, heads), packed);
    for (size_t first = first_position; first < end; first += kPagePositions) {
      const size_t count = std::min(kPagePositions, end - first);
      const Rows matches = Rows::dense(chains + kPagePositions, heads, count);
      kernels.multiply(Matrix::of_floats(keys.pages[first / kPagePositions], count, queries.width), packed, matches);
      kernels.rectify(matches.data, heads * count);
      kernels.multiply_transposed(Matrix::of_floats(matches.data, heads, count),
                                  Rows::dense(const_cast<float*>(head_weights) + first_head, 1, heads),
                                  Rows::dense(chains, 1, count));
      kernels.add_scaled(chains, 1, scores + first, count);
    }
  }
}

// Finds the least chosen rank a few bits at a time, so that no scores can make it take more than linear time.
void choose_best(std::span<const float> scores, std::span<uint32_t> best) {
  constexpr std::array kShifts = {22U, 11U, 0U};
  constexpr uint32_t kDigits = 1U << 11;
  uint32_t least_rank = 0;
  uint32_t known_bits = 0;
  size_t ties = best.size();  // Of those that have the known bits.
  for (const uint32_t shift : kShifts) {
    std::array<uint32_t, kDigits> counts{};
    for (const float score : scores) {
      const uint32_t rank = arithmetic::rank_of_score(score);
      if ((rank & known_bits) == least_rank) ++counts[(rank >> shift) % kDigits];
    }
    uint32_t digit = kDigits - 1;
    while (counts[digit] < ties) ties -= counts[digit--];
    least_rank |= digit << shift;
    known_bits = ~0U << shift;
  }
  size_t place = 0;
  for (uint32_t position = 0; place < best.size(); ++position) {
    const uint32_t rank = arithmetic::rank_of_score(scores[position]);
    if (rank < least_rank || (rank == least_rank && ties == 0)) continue;
    ties -= rank == least_rank ? 1 : 0;
    best[place++] = position;
  }
}

}  // namespace

void CpuBackend::score_positions(const IndexQueries& index, std::span<const AttentionContext> keys, Rows scores) {
  constexpr size_t kTaskPositions = kTaskPages * kPagePositions;
  // Neighbouring tasks are rows of one stretch, which share its keys if they are of one sequence.
  pool_.for_each(divide_up(scores.width, kTaskPositions) * scores.count, [&](size_t task, size_t worker) {
    const size_t row = task % scores.count;
    const size_t first = task / scores.count * kTaskPositions;
    if (first >= keys[row].positions) return;
    score_pages(kernels_, Rows::dense(index.queries.row(row), index.heads(), index.key_width()),
                index.head_weights.row(row), keys[row], first, scores.row(row), worker_scratch_[worker]);
  });
}

void CpuBackend::gather_best(Rows scores, std::span<const AttentionContext> entries, size_t entry_width, Rows chosen) {
  const size_t most = chosen.width / entry_width;
  std::vector<uint32_t> positions(scores.count * most);
  const auto best_of = [&](size_t row) {
    return std::span(positions).subspan(row * most, std::min(most, entries[row].positions));
  };
  pool_.for_each(scores.count, [&](size_t row, size_t) {
    choose_best({scores.row(row), entries[row].positions}, best_of(row));
  });
  pool_.for_each(divide_up(most, kTaskEntries) * scores.count, [&](size_t task, size_t) {
    const size_t row = task % scores.count;
    const size_t first = task / scores.count * kTaskEntries;
    const std::span<const uint32_t> best = best_of(row);
    for (size_t place = first; place < std::min(best.size(), first + kTaskEntries); ++place) {
      const float* page = entries[row].pages[best[place] / kPagePositions];
      float* entry = chosen.row(row) + place * entry_width;
      std::copy_n(page + best[place] % kPagePositions * entry_width, entry_width, entry);
      if (std::isnan(scores.row(row)[best[place]])) std::fill_n(entry, entry_width, NAN);
    }
  });
}

}  // namespace millrace
