// The CPU's two kinds of attention, split into tasks by head.
#include <algorithm>
#include <array>

#include "compute/cpu/cpu_backend.h"

namespace millrace {
namespace {

// Bounds the folded queries, which are several times the size of the plain ones.
constexpr size_t kRoundRows = 48;
// The heads of a task share each page of keys, and their queries and sums fit the second-level cache beside it.
constexpr size_t kMaxTaskHeads = 24;
constexpr size_t kMinTaskHeads = 6;
static_assert(kPagePositions <= kMaxPanelOutputs);

// For some heads, the latents of a stretch of a context, weighted by exp(score - maximum).
struct WeightedLatents {
  Rows sums;
  std::array<float, kMaxTaskHeads> maxima{};
  std::array<float, kMaxTaskHeads> totals{};
  bool is_empty = true;

  // `later` is left empty, and may be left with this one's memory.
  void append(const Kernels& kernels, WeightedLatents& later) {
    if (is_empty) return std::swap(*this, later);
    for (size_t head = 0; head < sums.count; ++head) {
      const auto both = arithmetic::SoftmaxJoin::of(maxima[head], later.maxima[head]);
      maxima[head] = both.maximum;
      totals[head] = both.join(totals[head], later.totals[head]);
      kernels.scale(both.earlier_share, sums.row(head), sums.width);
      kernels.add_scaled(later.sums.row(head), both.later_share, sums.row(head), sums.width);
    }
    later.is_empty = true;
  }
};

// The softmax-weighted means of one row's latents, for some heads.
void average_latents(const Kernels& kernels, Rows queries, float score_scale, const AttentionContext& context,
                     Rows means, HostMemory& scratch) {
  const size_t heads = queries.count;
  const size_t packed_count = packed_floats(heads, queries.width);
  scratch.reserve((packed_count + heads * (kPagePositions + 3 * means.width)) * sizeof(float));
  auto* const packed = scratch.as<float>();
  kernels.pack(queries, packed);
  const Rows all_sums = Rows::dense(packed + packed_count + heads * kPagePositions, 3 * heads, means.width);
  WeightedLatents page{all_sums.rows(0, heads)};
  WeightedLatents part{all_sums.rows(heads, heads)};
  WeightedLatents whole{all_sums.rows(2 * heads, heads)};

  const size_t pages = divide_up(context.positions, kPagePositions);
  const size_t part_pages = divide_up(pages, arithmetic::kMaxContextParts);
  for (size_t index = 0; index < pages; ++index) {
    const size_t count = std::min(kPagePositions, context.positions - index * kPagePositions);
    const Matrix entries{WeightFormat::kF32, count, queries.width,
                         reinterpret_cast<const std::byte*>(context.pages[index])};
    const Rows scores = Rows::dense(packed + packed_count, heads, count);
    kernels.multiply(entries, packed, scores);
    for (size_t head = 0; head < heads; ++head) {
      kernels.scale(score_scale, scores.row(head), count);
      page.maxima[head] = kernels.maximum(scores.row(head), count);
      page.totals[head] = kernels.exponentiate(scores.row(head), page.maxima[head], count);
    }
    kernels.multiply_transposed(entries, scores, page.sums);
    page.is_empty = false;
    part.append(kernels, page);
    if ((index + 1) % part_pages == 0 || index + 1 == pages) whole.append(kernels, part);
  }
  for (size_t head = 0; head < heads; ++head) {
    std::copy_n(whole.sums.row(head), means.width, means.row(head));
    kernels.scale(arithmetic::reciprocal(whole.totals[head]), means.row(head), means.width);
  }
}

}  // namespace

void CpuBackend::run_kda(const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output) {
  pool_.for_each(sequences.size() * weights.heads, [&](size_t task, size_t worker) {
    HostMemory& scratch = worker_scratch_[worker];
    scratch.reserve(kda_scratch_floats(weights.head_width) * sizeof(float));
    kernels_.run_kda_head(weights, task % weights.heads, input, sequences[task / weights.heads], output,
                          scratch.as<float>());
  });
}

void CpuBackend::attend(const AttentionWeights& weights, Rows queries, std::span<const AttentionContext> contexts,
                        Rows output) {
  for (size_t first = 0; first < queries.count; first += kRoundRows) {
    const size_t count = std::min(kRoundRows, queries.count - first);
    attend_rows(weights, queries.rows(first, count), contexts.subspan(first, count), output.rows(first, count));
  }
}

// Keys and values are never expanded: the expansion's key half is folded into the queries, and its value half is
// applied to the summed latents.
void CpuBackend::attend_rows(const AttentionWeights& weights, Rows queries, std::span<const AttentionContext> contexts,
                             Rows output) {
  const size_t heads = weights.heads;
  const size_t latent_width = weights.latent_width();
  const size_t entry_width = weights.entry_width();
  const size_t query_width = weights.key_width + weights.shared_key_width;
  const size_t expanded_width = weights.key_width + weights.value_width;
  // Each head of each row has [folded query | summed latent].
  const size_t slot_width = entry_width + latent_width;
  const Rows slots = scratch_rows(queries.count, heads * slot_width);

  pool_.for_each(heads, [&](size_t head, size_t) {
    const Rows plain = queries.columns(head * query_width, query_width);
    const Rows folded = slots.columns(head * slot_width, entry_width);
    for (size_t row = 0; row < plain.count; ++row)
      std::copy_n(plain.row(row) + weights.key_width, weights.shared_key_width, folded.row(row) + latent_width);
    kernels_.multiply_transposed(weights.expansion.row_range(head * expanded_width, weights.key_width),
                                 plain.columns(0, weights.key_width), folded.columns(0, latent_width));
  });

  const float score_scale = arithmetic::reciprocal_root(static_cast<float>(query_width));
  size_t task_heads = kMaxTaskHeads;
  while (task_heads > kMinTaskHeads && queries.count * heads < task_heads * pool_.size()) task_heads /= 2;
  const size_t row_tasks = divide_up(heads, task_heads);
  pool_.for_each(queries.count * row_tasks, [&](size_t task, size_t worker) {
    const size_t row = task / row_tasks;
    const size_t first_head = task % row_tasks * task_heads;
    const Rows mine =
        Rows::dense(slots.row(row), heads, slot_width).rows(first_head, std::min(task_heads, heads - first_head));
    average_latents(kernels_, mine.columns(0, entry_width), score_scale, contexts[row],
                    mine.columns(entry_width, latent_width), worker_scratch_[worker]);
  });

  std::vector<Product> values;
  values.reserve(heads);
  for (size_t head = 0; head < heads; ++head) {
    values.push_back({weights.expansion.row_range(head * expanded_width + weights.key_width, weights.value_width),
                      slots.columns(head * slot_width + entry_width, latent_width),
                      output.columns(head * weights.value_width, weights.value_width)});
  }
  multiplier_.run(values);
}

}  // namespace millrace
