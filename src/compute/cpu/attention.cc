// The CPU's two kinds of attention, split into tasks by head.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "compute/cpu/cpu_backend.h"

namespace millrace {
namespace {

// Bounds the folded queries, which are several times the size of the plain ones.
constexpr size_t kRoundRows = 48;
// The heads of a task share each page of keys, and their queries and sums fit the second-level cache beside it.
constexpr size_t kMaxTaskHeads = 24;
constexpr size_t kMinTaskHeads = 6;

// Softmax-weighted sums of one row's latents for some heads, a page at a time with a running maximum.
void sum_latents(const Kernels& kernels, Rows queries, const AttentionContext& context, Rows sums,
                 HostMemory& scratch) {
  const size_t heads = queries.count;
  const size_t packed_count = packed_floats(heads, queries.width);
  scratch.reserve((packed_count + heads * kPagePositions) * sizeof(float));
  auto* const packed = scratch.as<float>();
  kernels.pack(WeightFormat::kF32, queries, packed);

  std::array<float, kMaxTaskHeads> maxima{};
  std::array<float, kMaxTaskHeads> totals{};
  maxima.fill(-std::numeric_limits<float>::infinity());
  for (size_t head = 0; head < heads; ++head) std::fill_n(sums.row(head), sums.width, 0.0F);

  for (size_t first = 0; first < context.positions; first += kPagePositions) {
    const size_t count = std::min(kPagePositions, context.positions - first);
    const Matrix page{WeightFormat::kF32, count, queries.width,
                      reinterpret_cast<const std::byte*>(context.pages[first / kPagePositions])};
    const Rows scores = Rows::dense(packed + packed_count, heads, count);
    for (size_t key = 0; key < count; key += kMaxPanelOutputs) {
      const size_t keys = std::min(kMaxPanelOutputs, count - key);
      kernels.multiply(page.row_range(key, keys), packed, scores.columns(key, keys));
    }
    for (size_t head = 0; head < heads; ++head) {
      const float page_maximum = *std::max_element(scores.row(head), scores.row(head) + count);
      if (page_maximum > maxima[head]) {
        const float shrink = std::exp(maxima[head] - page_maximum);
        kernels.scale(shrink, sums.row(head), sums.width);
        totals[head] *= shrink;
        maxima[head] = page_maximum;
      }
      totals[head] += kernels.exponentiate(scores.row(head), maxima[head], count);
    }
    kernels.add_transposed_product(page, scores, sums);
  }
  for (size_t head = 0; head < heads; ++head) kernels.scale(1 / totals[head], sums.row(head), sums.width);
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
    for (size_t row = 0; row < plain.count; ++row) {
      std::fill_n(folded.row(row), latent_width, 0.0F);
      std::copy_n(plain.row(row) + weights.key_width, weights.shared_key_width, folded.row(row) + latent_width);
    }
    kernels_.add_transposed_product(weights.expansion.row_range(head * expanded_width, weights.key_width),
                                    plain.columns(0, weights.key_width), folded.columns(0, latent_width));
    const float score_scale = 1 / std::sqrt(static_cast<float>(query_width));
    for (size_t row = 0; row < plain.count; ++row) kernels_.scale(score_scale, folded.row(row), entry_width);
  });

  size_t task_heads = kMaxTaskHeads;
  while (task_heads > kMinTaskHeads && queries.count * heads < task_heads * pool_.size()) task_heads /= 2;
  const size_t row_tasks = divide_up(heads, task_heads);
  pool_.for_each(queries.count * row_tasks, [&](size_t task, size_t worker) {
    const size_t row = task / row_tasks;
    const size_t first_head = task % row_tasks * task_heads;
    const Rows mine =
        Rows::dense(slots.row(row), heads, slot_width).rows(first_head, std::min(task_heads, heads - first_head));
    sum_latents(kernels_, mine.columns(0, entry_width), contexts[row], mine.columns(entry_width, latent_width),
                worker_scratch_[worker]);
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
