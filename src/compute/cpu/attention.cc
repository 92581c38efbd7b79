// The CPU's kinds of attention, split into tasks by head.
#include <algorithm>
#include <array>
#include <utility>

#include "compute/cpu/cpu_backend.h"

namespace millrace {
namespace {

// Bounds the folded queries, which are several times the size of the plain ones.
constexpr size_t kRoundRows = 48;
// The heads of a task share each page of keys, and their queries and sums fit the second-level cache beside it.
constexpr size_t kMaxTaskHeads = 24;
constexpr size_t kMinTaskHeads = 6;
static_assert(kPagePositions <= kMaxPanelOutputs);

// In plain attention, this many blocks of queries share each copy of a page.
constexpr size_t kMaxTaskBlocks = 3;

// For some queries, the latents or values of a stretch of a context, weighted by exp(score - maximum).
struct WeightedLatents {
  Rows sums;
  std::array<float, kMaxBlockRows> maxima{};
  std::array<float, kMaxBlockRows> totals{};
  bool is_empty = true;

  // Becomes one page's. The values are the first columns of theirs, and `score_memory` holds a page for each query.
  void weigh(const Kernels& kernels, const float* packed_queries, float score_scale, const Matrix& keys,
             const Matrix& values, float* score_memory) {
    const Rows scores = Rows::dense(score_memory, sums.count, keys.rows);
    kernels.multiply(keys, packed_queries, scores);
    kernels.scale(score_scale, scores.data, scores.count * scores.width);
    for (size_t query = 0; query < sums.count; ++query)
      maxima[query] = kernels.maximum(scores.row(query), scores.width);
    for (size_t query = 0; query < sums.count; ++query)
      totals[query] = kernels.exponentiate(scores.row(query), maxima[query], scores.width);
    kernels.multiply_transposed(values, scores, sums);
    is_empty = false;
  }

  void write_means(const Kernels& kernels, Rows means) const {
    for (size_t query = 0; query < sums.count; ++query) {
      std::copy_n(sums.row(query), means.width, means.row(query));
      kernels.scale(arithmetic::reciprocal(totals[query]), means.row(query), means.width);
    }
  }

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
    const Matrix entries = Matrix::of_floats(context.pages[index], count, queries.width);
    page.weigh(kernels, packed, score_scale, entries, entries, packed + packed_count);
    part.append(kernels, page);
    if ((index + 1) % part_pages == 0 || index + 1 == pages) whole.append(kernels, part);
  }
  whole.write_means(kernels, means);
}

// Products want their matrix in one piece.
Matrix copy_page(Rows rows, size_t first, float* memory) {
  const size_t count = std::min(kPagePositions, rows.count - first);
  for (size_t row = 0; row < count; ++row) std::copy_n(rows.row(first + row), rows.width, memory + row * rows.width);
  return Matrix::of_floats(memory, count, rows.width);
}

// The softmax-weighted means of one head's values, for up to kMaxTaskBlocks blocks of queries.
void average_values(const Kernels& kernels, Rows queries, Rows keys, Rows values, Rows means, HostMemory& scratch) {
  const size_t width = queries.width;
  const size_t block_floats = packed_floats(kMaxBlockRows, width);
  const size_t page_floats = packed_floats(kPagePositions, width);
  scratch.reserve((3 * kMaxTaskBlocks * block_floats + 2 * page_floats + kMaxBlockRows * kPagePositions) *
                  sizeof(float));
  auto* next = scratch.as<float>();
  const auto take = [&next](size_t floats) { return std::exchange(next, next + floats); };
  struct Block {
    float* packed = nullptr;
    WeightedLatents page;
    WeightedLatents whole;
  };
  std::vector<Block> blocks;
  for (size_t first = 0; first < queries.count; first += kMaxBlockRows) {
    const size_t count = std::min(kMaxBlockRows, queries.count - first);
    blocks.push_back({take(block_floats),
                      {Rows::dense(take(block_floats), count, width)},
                      {Rows::dense(take(block_floats), count, width)}});
    kernels.pack(queries.rows(first, count), blocks.back().packed);
  }
  const float score_scale = arithmetic::reciprocal_root(static_cast<float>(width));
  for (size_t first = 0; first < keys.count; first += kPagePositions) {
    const Matrix page_keys = copy_page(keys, first, next);
    const Matrix page_values = copy_page(values, first, next + page_floats);
    for (Block& block : blocks) {
      block.page.weigh(kernels, block.packed, score_scale, page_keys, page_values, next + 2 * page_floats);
      block.whole.append(kernels, block.page);
    }
  }
  for (size_t index = 0; index < blocks.size(); ++index)
    blocks[index].whole.write_means(kernels, means.rows(index * kMaxBlockRows, blocks[index].whole.sums.count));
}

}  // namespace

void CpuBackend::attend_plainly(const PlainAttention& attention, Rows output) {
  const size_t heads = attention.heads();
  const size_t even_blocks = heads * output.count / kMaxBlockRows / (4 * pool_.size());
  const size_t task_rows = kMaxBlockRows * std::clamp<size_t>(even_blocks, 1, kMaxTaskBlocks);
  const size_t head_tasks = divide_up(output.count, task_rows);
  pool_.for_each(heads * head_tasks, [&](size_t task, size_t worker) {
    const size_t first = task % head_tasks * task_rows;
    const size_t count = std::min(task_rows, output.count - first);
    const auto head = [&](Rows rows) { return attention.head_of(rows, task / head_tasks); };
    average_values(kernels_, head(attention.queries).rows(first, count), head(attention.keys), head(attention.values),
                   head(output).rows(first, count), worker_scratch_[worker]);
  });
}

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
