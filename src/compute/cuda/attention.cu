// Latent attention, split along the context. Keys and values are never expanded: the expansion's key half is folded
// into the queries, and its value half is applied to the summed latents.
#include "compute/cuda/plain_tile.cuh"

namespace millrace::cuda {
namespace {

using arithmetic::SoftmaxJoin;

constexpr size_t kMaxParts = arithmetic::kMaxContextParts;

// The rows that one set of launches attends for.
struct Round {
  List<RoundContext, 16> contexts;
  List<const float*, 64> pages;
  Rows queries;
  uint32_t heads;
  uint32_t key_width;
  uint32_t latent_width;
  uint32_t entry_width;
  float score_scale;
  float* latents;  // [row][head][latent]: first the folded queries, at last the summed latents.
  float* sums;     // [part][head][latent], weighted by exp(score - maximum).
  float2* scales;  // [part][head]: that maximum, and the total of the weights.
};

template <uint32_t kWarpHeads>
struct PartShared {
  typename PlainTile<kWarpHeads>::Shared tile;
  float weights[PlainTile<kWarpHeads>::kRows][kPagePositions];
};

// Block (x, y, z) has some heads, a part and a row. It joins each page's sums to those of the pages before.
template <uint32_t kWarpHeads>
__global__ void __launch_bounds__(PlainTile<kWarpHeads>::kThreads, 2)
    attend_parts(const __grid_constant__ Round round) {
  using Tile = PlainTile<kWarpHeads>;
  static_assert(Tile::kColumns == kPagePositions);
  begin_kernel();
  auto& shared = *reinterpret_cast<PartShared<kWarpHeads>*>(shared_memory());
  const RoundContext context = round.contexts[blockIdx.z];
  const uint32_t first_page = blockIdx.y * context.part_pages();
  const uint32_t end_page = min(first_page + context.part_pages(), context.pages());
  if (first_page >= end_page) return;

  const uint32_t first_head = blockIdx.x * Tile::kRows;
  const uint32_t heads = round.heads - first_head;
  const uint32_t latent_width = round.latent_width;
  const uint32_t query_width = round.key_width + round.entry_width - latent_width;
  const float* folded = round.latents + (size_t{blockIdx.z} * round.heads + first_head) * latent_width;
  const float* shared_keys = row_of(round.queries, blockIdx.z) + first_head * query_width + round.key_width;
  const size_t first_slot = size_t{context.first_part + blockIdx.y} * round.heads + first_head;
  float2 scales[kWarpHeads] = {};

  for (uint32_t page = first_page; page < end_page; ++page) {
    const float* entries = round.pages[context.first_page + page];
    const uint32_t positions = min(context.positions - page * Tile::kColumns, Tile::kColumns);
    Tile scores;
    scores.template accumulate<true>(
        shared.tile, heads, positions, round.entry_width,
        [&](uint32_t head, uint32_t k) {
          return *(k < latent_width ? folded + (head * latent_width + k)
                                    : shared_keys + (head * query_width + k - latent_width));
        },
        [&](uint32_t k, uint32_t position) { return entries[position * round.entry_width + k]; });

    SoftmaxJoin joins[kWarpHeads];
#pragma unroll
    for (uint32_t head = 0; head < kWarpHeads; ++head) {
      float maximum = -INFINITY;
#pragma unroll
      for (uint32_t index = 0; index < Tile::kLaneColumns; ++index) {
        float& score = scores.sums[head][index];
        score = Tile::column(index) < positions ? score * round.score_scale : -INFINITY;
        maximum = fmaxf(maximum, score);
      }
      maximum = maximum_of_lanes(maximum);
#pragma unroll
      for (uint32_t index = 0; index < Tile::kLaneColumns; ++index) {
        float& score = scores.sums[head][index];
        shared.weights[Tile::row(head)][Tile::column(index)] = score = arithmetic::exp(score - maximum);
      }
      const float total = finish_row_sum(scores.sums[head]);
      joins[head] = SoftmaxJoin::of(scales[head].x, maximum);
      scales[head] = page == first_page ? float2{maximum, total}
                                        : float2{joins[head].maximum, joins[head].join(scales[head].y, total)};
    }

    // Each thread reads back only the weights that it wrote.
    for (uint32_t first = 0; first < latent_width; first += Tile::kColumns) {
      Tile part;
      part.template accumulate<false>(
          shared.tile, heads, latent_width - first, positions,
          [&](uint32_t head, uint32_t position) { return shared.weights[head][position]; },
          [&](uint32_t position, uint32_t column) { return entries[position * round.entry_width + first + column]; });
#pragma unroll
      for (uint32_t head = 0; head < kWarpHeads; ++head) {
#pragma unroll
        for (uint32_t index = 0; index < Tile::kLaneColumns; ++index) {
          if (Tile::row(head) >= heads || first + Tile::column(index) >= latent_width) continue;
          float& sum = round.sums[(first_slot + Tile::row(head)) * latent_width + first + Tile::column(index)];
          sum = page == first_page ? part.sums[head][index] : joins[head].join(sum, part.sums[head][index]);
        }
      }
    }
  }
#pragma unroll
  for (uint32_t head = 0; head < kWarpHeads; ++head) {
    if (lane_index() == 0 && Tile::row(head) < heads) round.scales[first_slot + Tile::row(head)] = scales[head];
  }
}

// Block (x, y) has a head and a row, and a thread for each part.
__global__ void join_parts(const __grid_constant__ Round round) {
  begin_kernel();
  auto* scales = reinterpret_cast<float2*>(shared_memory());
  auto* joins = reinterpret_cast<SoftmaxJoin*>(scales + kMaxParts);
  const RoundContext context = round.contexts[blockIdx.y];
  const uint32_t parts = context.parts();
  const auto slot_of = [&](uint32_t part) { return size_t{context.first_part + part} * round.heads + blockIdx.x; };
  if (threadIdx.x < parts) scales[threadIdx.x] = round.scales[slot_of(threadIdx.x)];
  __syncthreads();
  if (threadIdx.x < parts) {
    float earlier_maximum = -INFINITY;
    for (uint32_t part = 0; part < threadIdx.x; ++part) earlier_maximum = fmaxf(earlier_maximum, scales[part].x);
    joins[threadIdx.x] = SoftmaxJoin::of(earlier_maximum, scales[threadIdx.x].x);
  }
  __syncthreads();
  float total = scales[0].y;
  for (uint32_t part = 1; part < parts; ++part) total = joins[part].join(total, scales[part].y);
  const float inverse_total = arithmetic::reciprocal(total);
  for (uint32_t column = threadIdx.x; column < round.latent_width; column += blockDim.x) {
    float sum = round.sums[slot_of(0) * round.latent_width + column];
#pragma unroll 8
    for (uint32_t part = 1; part < parts; ++part)
      sum = joins[part].join(sum, round.sums[slot_of(part) * round.latent_width + column]);
    round.latents[(size_t{blockIdx.y} * round.heads + blockIdx.x) * round.latent_width + column] = sum * inverse_total;
  }
}

template <uint32_t kWarpHeads>
void launch_parts(Queue& queue, const Round& round, const AttentionRound& lists) {
  using Tile = PlainTile<kWarpHeads>;
  queue.launch(attend_parts<kWarpHeads>,
               {divide_up(round.heads, Tile::kRows), lists.most_parts, lists.contexts.size(), Tile::kThreads,
                sizeof(PartShared<kWarpHeads>)},
               round);
}

}  // namespace

void attend(Queue& queue, const AttentionWeights& weights, Rows queries, const AttentionRound& lists, Rows output) {
  const size_t heads = weights.heads;
  const size_t latent_width = weights.latent_width();
  const size_t query_width = weights.key_width + weights.shared_key_width;
  const size_t expanded_width = weights.key_width + weights.value_width;
  Round round{.queries = queries,
              .heads = static_cast<uint32_t>(heads),
              .key_width = static_cast<uint32_t>(weights.key_width),
              .latent_width = static_cast<uint32_t>(latent_width),
              .entry_width = static_cast<uint32_t>(weights.entry_width()),
              .score_scale = arithmetic::reciprocal_root(static_cast<float>(query_width))};
  float* scratch = queue.scratch(lists.scratch_floats());
  round.scales = reinterpret_cast<float2*>(scratch);
  round.sums = scratch + lists.sums_offset_floats();
  round.latents = scratch + lists.latents_offset_floats();
  const Rows latents{round.latents, queries.count, latent_width, heads * latent_width};

  multiply_plainly(queue, {weights.expansion.row_range(0, weights.key_width), queries.columns(0, weights.key_width),
                           latents, true, heads, expanded_width, query_width, latent_width});
  queue.fill(round.contexts, lists.contexts);
  queue.fill(round.pages, lists.pages);
  // Few heads to a block fill the GPU when there is little to do. Many share each page.
  if (lists.parts * heads < size_t{24} * queue.gpu().multiProcessorCount) {
    launch_parts<1>(queue, round, lists);
  } else {
    launch_parts<6>(queue, round, lists);
  }
  queue.launch(join_parts,
               {.x = heads,
                .y = queries.count,
                .threads = kMaxParts,
                .shared_bytes = kMaxParts * (sizeof(float2) + sizeof(SoftmaxJoin))},
               round);
  multiply_plainly(
      queue, {weights.expansion.row_range(weights.key_width, weights.value_width), latents,
              output.columns(0, weights.value_width), false, heads, expanded_width, latent_width, weights.value_width});
}

}  // namespace millrace::cuda
