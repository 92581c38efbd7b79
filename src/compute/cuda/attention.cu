// Latent attention, split along the context, and plain attention. In the former, keys and values are never expanded:
// the expansion's key half is folded into the queries, and its value half is applied to the summed latents.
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

template <uint32_t kWarpQueries>
struct PartShared {
  typename PlainTile<kWarpQueries>::Shared tile;
  float weights[PlainTile<kWarpQueries>::kRows][kPagePositions];
};

// Up to a page of keys or values.
struct PageRows {
  const float* data;
  uint32_t width;
  uint32_t stride;
};

// A block's sums of values, weighted by exp(score - maximum), as pages are joined to them.
template <uint32_t kWarpQueries>
struct WeightedSums {
  using Tile = PlainTile<kWarpQueries>;
  static_assert(Tile::kColumns == kPagePositions);

  float* sums;
  uint32_t sum_stride;
  uint32_t queries;
  float score_scale;
  float2 scales[kWarpQueries] = {};  // That maximum, and the total of the weights.

  // Calls step(this warp's query, this lane's column, sum) for those of a tile's columns from `first` on.
  template <typename Step>
  __device__ __forceinline__ void for_each_sum(uint32_t first, uint32_t width, Step step) const {
#pragma unroll
    for (uint32_t own = 0; own < kWarpQueries; ++own) {
#pragma unroll
      for (uint32_t index = 0; index < Tile::kLaneColumns; ++index) {
        if (Tile::row(own) >= queries || first + Tile::column(index) >= width) continue;
        step(own, index, sums[Tile::row(own) * sum_stride + first + Tile::column(index)]);
      }
    }
  }

  template <typename Query>
  __device__ __forceinline__ void add_page(Query query, PageRows keys, PageRows values, uint32_t positions,
                                           bool is_first) {
    auto& shared = *reinterpret_cast<PartShared<kWarpQueries>*>(shared_memory());
    Tile scores;
    scores.template accumulate<true>(
        shared.tile, queries, positions, keys.width, query,
        [&](uint32_t k, uint32_t position) { return keys.data[position * keys.stride + k]; });

    SoftmaxJoin joins[kWarpQueries];
#pragma unroll
    for (uint32_t own = 0; own < kWarpQueries; ++own) {
      float maximum = -INFINITY;
#pragma unroll
      for (uint32_t index = 0; index < Tile::kLaneColumns; ++index) {
        float& score = scores.sums[own][index];
        score = Tile::column(index) < positions ? score * score_scale : -INFINITY;
        maximum = fmaxf(maximum, score);
      }
      maximum = maximum_of_lanes(maximum);
#pragma unroll
      for (uint32_t index = 0; index < Tile::kLaneColumns; ++index) {
        float& score = scores.sums[own][index];
        shared.weights[Tile::row(own)][Tile::column(index)] = score = arithmetic::exp(score - maximum);
      }
      const float total = finish_row_sum(scores.sums[own]);
      joins[own] = SoftmaxJoin::of(scales[own].x, maximum);
      scales[own] =
          is_first ? float2{maximum, total} : float2{joins[own].maximum, joins[own].join(scales[own].y, total)};
    }

    // Each thread reads back only the weights that it wrote.
    for (uint32_t first = 0; first < values.width; first += Tile::kColumns) {
      Tile part;
      part.template accumulate<false>(
          shared.tile, queries, values.width - first, positions,
          [&](uint32_t row, uint32_t position) { return shared.weights[row][position]; },
          [&](uint32_t position, uint32_t column) { return values.data[position * values.stride + first + column]; });
      for_each_sum(first, values.width, [&](uint32_t own, uint32_t index, float& sum) {
        sum = is_first ? part.sums[own][index] : joins[own].join(sum, part.sums[own][index]);
      });
    }
  }
};

// Block (x, y, z) has some heads, a part and a row.
template <uint32_t kWarpHeads>
__global__ void __launch_bounds__(PlainTile<kWarpHeads>::kThreads, 2)
    attend_parts(const __grid_constant__ Round round) {
  using Tile = PlainTile<kWarpHeads>;
  begin_kernel();
  const RoundContext context = round.contexts[blockIdx.z];
  const uint32_t first_page = blockIdx.y * context.part_pages();
  const uint32_t end_page = min(first_page + context.part_pages(), context.pages());
  if (first_page >= end_page) return;

  const uint32_t first_head = blockIdx.x * Tile::kRows;
  const uint32_t latent_width = round.latent_width;
  const uint32_t query_width = round.key_width + round.entry_width - latent_width;
  const float* folded = round.latents + (size_t{blockIdx.z} * round.heads + first_head) * latent_width;
  const float* shared_keys = row_of(round.queries, blockIdx.z) + first_head * query_width + round.key_width;
  const size_t first_slot = size_t{context.first_part + blockIdx.y} * round.heads + first_head;
  const auto query = [&](uint32_t head, uint32_t k) {
    return *(k < latent_width ? folded + (head * latent_width + k)
                              : shared_keys + (head * query_width + k - latent_width));
  };
  WeightedSums<kWarpHeads> part{round.sums + first_slot * latent_width, latent_width, round.heads - first_head,
                                round.score_scale};
  for (uint32_t page = first_page; page < end_page; ++page) {
    const float* entries = round.pages[context.first_page + page];
    part.add_page(query, {entries, round.entry_width, round.entry_width}, {entries, latent_width, round.entry_width},
                  min(context.positions - page * Tile::kColumns, Tile::kColumns), page == first_page);
  }
#pragma unroll
  for (uint32_t head = 0; head < kWarpHeads; ++head) {
    if (lane_index() == 0 && Tile::row(head) < part.queries)
      round.scales[first_slot + Tile::row(head)] = part.scales[head];
  }
}

struct PlainHeads {
  PlainAttention attention;
  Rows output;
  float score_scale;
};

// Block (x, y) has some queries and a head.
template <uint32_t kWarpQueries>
__global__ void __launch_bounds__(PlainTile<kWarpQueries>::kThreads, 2)
    attend_heads(const __grid_constant__ PlainHeads heads) {
  using Tile = PlainTile<kWarpQueries>;
  begin_kernel();
  const PlainAttention& attention = heads.attention;
  const auto width = static_cast<uint32_t>(attention.head_width);
  const auto head_from = [&](const Rows& rows, uint32_t first) {
    return PageRows{row_of(rows, first) + blockIdx.y * width, width, static_cast<uint32_t>(rows.stride)};
  };
  const uint32_t first_query = blockIdx.x * Tile::kRows;
  const PageRows queries = head_from(attention.queries, first_query);
  WeightedSums<kWarpQueries> whole{row_of(heads.output, first_query) + blockIdx.y * width,
                                   static_cast<uint32_t>(heads.output.stride),
                                   static_cast<uint32_t>(heads.output.count) - first_query, heads.score_scale};
  const auto positions = static_cast<uint32_t>(attention.keys.count);
  for (uint32_t first = 0; first < positions; first += Tile::kColumns) {
    whole.add_page([&](uint32_t row, uint32_t k) { return queries.data[row * queries.stride + k]; },
                   head_from(attention.keys, first), head_from(attention.values, first),
                   min(positions - first, Tile::kColumns), first == 0);
  }
  for (uint32_t first = 0; first < width; first += Tile::kColumns) {
    whole.for_each_sum(first, width,
                       [&](uint32_t own, uint32_t, float& sum) { sum *= arithmetic::reciprocal(whole.scales[own].y); });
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

template <uint32_t kWarpQueries>
void launch_heads(Queue& queue, const PlainHeads& heads) {
  using Tile = PlainTile<kWarpQueries>;
  queue.launch(attend_heads<kWarpQueries>,
               {divide_up(heads.output.count, Tile::kRows), heads.attention.heads(), 1, Tile::kThreads,
                sizeof(PartShared<kWarpQueries>)},
               heads);
}

}  // namespace

void attend_plainly(Queue& queue, const PlainAttention& attention, Rows output) {
  const PlainHeads heads{attention, output, arithmetic::reciprocal_root(static_cast<float>(attention.head_width))};
  output.count <= PlainTile<1>::kRows ? launch_heads<1>(queue, heads) : launch_heads<6>(queue, heads);
}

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
