// The operations that work on one row at a time.
#include <bit>

#include "compute/cuda/device_math.cuh"

namespace millrace::cuda {
namespace {

constexpr size_t kThreads = 256;
constexpr size_t kMaxRowThreads = 1024;
constexpr size_t kMaxColumnBlocks = 1024;
constexpr uint32_t kBatch = 7;
constexpr uint32_t kSumLanes = arithmetic::kSumLanes;

// Block x has a row, and the blocks in y share its columns.
Grid cell_grid(Rows rows) {
  return {.x = rows.count,
          .y = std::min<size_t>(divide_up(rows.width, kThreads * (rows.count > 16 ? 4 : 1)), kMaxColumnBlocks),
          .threads = kThreads};
}

template <typename Step>
__device__ void for_each_column(size_t width, Step step) {
#pragma unroll 4
  for (size_t column = blockIdx.y * blockDim.x + threadIdx.x; column < width; column += gridDim.y * blockDim.x)
    step(column);
}

// One block for each row, of one or more teams. A team has a thread for each chain of a sum over the row.
Grid row_grid(Rows rows, size_t more_floats) {
  const size_t threads = std::min<size_t>(round_up(divide_up(rows.width, kBatch), kSumLanes), kMaxRowThreads);
  const size_t fewest = std::bit_ceil(std::max<size_t>(rows.width, kWarpLanes));
  return {.x = rows.count,
          .threads = std::min(threads, fewest),
          .shared_bytes = (2 * threads + more_floats) * sizeof(float)};
}

__device__ float* shared_floats() { return reinterpret_cast<float*>(shared_memory()); }

// Calls step(left[i], right[i]) for the terms of this thread's chain. Many are read at once, so their waits overlap.
template <typename Step>
__device__ void for_each_term(const float* left, const float* right, uint32_t width, Step step) {
  constexpr uint32_t kTerms = 2 * kBatch;
  for (uint32_t first = threadIdx.x % kSumLanes; first < width; first += kTerms * kSumLanes) {
    float2 terms[kTerms] = {};
#pragma unroll
    for (uint32_t index = 0; index < kTerms; ++index) {
      const uint32_t column = first + index * kSumLanes;
      if (column < width) terms[index] = {left[column], right[column]};
    }
#pragma unroll
    for (const float2& term : terms) step(term.x, term.y);
  }
}

// By a whole warp, once a team has stored its chains.
__device__ float sum_of_team(const float* stored) {
  float chains[kSumLanes / kWarpLanes];
#pragma unroll
  for (uint32_t index = 0; index < kSumLanes / kWarpLanes; ++index)
    chains[index] = index * kWarpLanes < blockDim.x ? stored[index * kWarpLanes + lane_index()] : 0;
  return finish_row_sum(chains);
}

// Some of a thread's columns of a row, read together so that their waits overlap. Past the end they are zero.
struct Batch {
  float at[kBatch] = {};

  Batch() = default;
  __device__ Batch(const float* row, uint32_t first, uint32_t width) {
#pragma unroll
    for (uint32_t index = 0; index < kBatch; ++index) {
      if (first + index * blockDim.x < width) at[index] = row[first + index * blockDim.x];
    }
  }

  __device__ void store(float* row, uint32_t first, uint32_t width) const {
#pragma unroll
    for (uint32_t index = 0; index < kBatch; ++index) {
      if (first + index * blockDim.x < width) row[first + index * blockDim.x] = at[index];
    }
  }
};

struct Bytes {
  const std::byte* from;
  std::byte* to;
  size_t size_bytes;
};

template <typename Word>
__global__ void copy_words(const __grid_constant__ Bytes bytes) {
  begin_kernel();
  for_each_column(bytes.size_bytes / sizeof(Word), [&](size_t index) {
    reinterpret_cast<Word*>(bytes.to)[index] = reinterpret_cast<const Word*>(bytes.from)[index];
  });
}

struct Copy {
  __device__ void operator()(float from, float& to) const { to = from; }
};

struct Add {
  __device__ void operator()(float from, float& to) const { to += from; }
};

struct SigmoidGate {
  __device__ void operator()(float logit, float& value) const { value *= sigmoid(logit); }
};

struct Glu {
  arithmetic::SoftCap gate_cap;
  arithmetic::SoftCap up_cap;

  __device__ void operator()(float up, float& gate) const { gate = arithmetic::glu(gate, up, gate_cap, up_cap); }
};

struct Gelu {
  arithmetic::GeluSeries series;

  __device__ void operator()(float from, float& to) const { to = arithmetic::gelu(from, series); }
};

template <typename Update>
struct Cells {
  Rows from;
  Rows to;
  Update update;
};

template <typename Update>
__global__ void update_cells(const __grid_constant__ Cells<Update> cells) {
  begin_kernel();
  const float* from = row_of(cells.from, blockIdx.x);
  float* to = row_of(cells.to, blockIdx.x);
  for_each_column(cells.to.width, [&](size_t column) { cells.update(from[column], to[column]); });
}

template <typename Update>
void update(Queue& queue, Rows from, Rows to, Update rule) {
  require(from.count == to.count && from.width == to.width, "an operation's rows have one shape");
  queue.launch(update_cells<Update>, cell_grid(to), {from, to, rule});
}

struct Rotation {
  Rows turns;
  Rows values;
  size_t head_width;
};

__global__ void rotate_pairs(const __grid_constant__ Rotation rotation) {
  begin_kernel();
  const size_t head_pairs = rotation.turns.width / 2;
  for_each_column(rotation.values.width / rotation.head_width * head_pairs, [&](size_t index) {
    const size_t at = index % head_pairs * 2;
    const size_t head_end = (index / head_pairs + 1) * rotation.head_width;
    const float* turn = row_of(rotation.turns, blockIdx.x) + at;
    float* pair = row_of(rotation.values, blockIdx.x) + (head_end - rotation.turns.width + at);
    arithmetic::turn_pair(turn, pair);
  });
}

struct Norm {
  Rows input;
  const float* weight;
  float epsilon;
  Rows output;
};

__global__ void __launch_bounds__(kMaxRowThreads) normalize_rows(const __grid_constant__ Norm norm) {
  prefetch_floats(norm.weight, norm.input.width);
  begin_kernel();
  const auto width = static_cast<uint32_t>(norm.input.width);
  const float* input = row_of(norm.input, blockIdx.x);
  if (threadIdx.x < kSumLanes) {
    float squares = 0;
    for_each_term(input, input, width, [&](float value, float) { squares = fmaf(value, value, squares); });
    shared_floats()[threadIdx.x] = squares;
  }
  __syncthreads();
  const float factor = arithmetic::norm_factor(sum_of_team(shared_floats()), width, norm.epsilon);
  for (uint32_t first = threadIdx.x; first < width; first += kBatch * blockDim.x) {
    Batch values(input, first, width);
    const Batch weights(norm.weight, first, width);
#pragma unroll
    for (uint32_t index = 0; index < kBatch; ++index)
      values.at[index] = weights.at[index] * (values.at[index] * factor);
    values.store(row_of(norm.output, blockIdx.x), first, width);
  }
}

struct Mix {
  List<Rows, 12> sources;
  uint32_t source_count;
  const float* query;
  float epsilon;
  Rows output;
};

// Each team scores one source at a time.
__global__ void __launch_bounds__(kMaxRowThreads) mix_rows(const __grid_constant__ Mix mix) {
  prefetch_floats(mix.query, mix.output.width);
  begin_kernel();
  const auto width = static_cast<uint32_t>(mix.output.width);
  const uint32_t team = threadIdx.x / kSumLanes;
  float* team_squares = shared_floats() + team * kSumLanes;
  float* team_matches = team_squares + blockDim.x;
  float* shares = shared_floats() + 2 * blockDim.x;
  for (uint32_t first = 0; first < mix.source_count; first += divide_up(blockDim.x, kSumLanes)) {
    const uint32_t source = first + team;
    if (source < mix.source_count) {
      float squares = 0;
      float match = 0;
      for_each_term(row_of(mix.sources[source], blockIdx.x), mix.query, width, [&](float value, float query) {
        squares = fmaf(value, value, squares);
        match = fmaf(value, query, match);
      });
      team_squares[threadIdx.x % kSumLanes] = squares;
      team_matches[threadIdx.x % kSumLanes] = match;
    }
    __syncthreads();
    if (source < mix.source_count && threadIdx.x % kSumLanes < kWarpLanes) {
      const float factor = arithmetic::norm_factor(sum_of_team(team_squares), width, mix.epsilon);
      const float score = sum_of_team(team_matches) * factor;
      if (lane_index() == 0) shares[source] = score;
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) arithmetic::apply_softmax(shares, mix.source_count);
  __syncthreads();
  for (uint32_t first = threadIdx.x; first < width; first += kBatch * blockDim.x) {
    Batch sums;
#pragma unroll 3
    for (uint32_t source = 0; source < mix.source_count; ++source) {
      const Batch values(row_of(mix.sources[source], blockIdx.x), first, width);
#pragma unroll
      for (uint32_t index = 0; index < kBatch; ++index)
        sums.at[index] = fmaf(shares[source], values.at[index], sums.at[index]);
    }
    sums.store(row_of(mix.output, blockIdx.x), first, width);
  }
}

struct Sum {
  Rows input;
  List<WeightedRow, 128> terms;
  size_t row_terms;
  Rows output;
};

__global__ void sum_terms(const __grid_constant__ Sum sum) {
  begin_kernel();
  for_each_column(sum.output.width, [&](size_t column) {
    float total = 0;
#pragma unroll 8
    for (size_t index = 0; index < sum.row_terms; ++index) {
      const WeightedRow term = sum.terms[blockIdx.x * sum.row_terms + index];
      total = fmaf(term.weight, row_of(sum.input, term.row)[column], total);
    }
    row_of(sum.output, blockIdx.x)[column] = total;
  });
}

}  // namespace

void copy_bytes(Queue& queue, const std::byte* from, std::byte* to, size_t size_bytes) {
  const bool in_words = (reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to) | size_bytes) % 4 == 0;
  queue.launch(in_words ? copy_words<uint32_t> : copy_words<uint8_t>, cell_grid({nullptr, 1, divide_up(size_bytes, 4)}),
               {from, to, size_bytes});
}

void copy(Queue& queue, Rows from, Rows to) { update(queue, from, to, Copy()); }
void add(Queue& queue, Rows from, Rows to) { update(queue, from, to, Add()); }
void activate_glu(Queue& queue, Rows gate, Rows up, GluCaps caps) {
  update(queue, up, gate, Glu{arithmetic::SoftCap::of(caps.gate), arithmetic::SoftCap::of(caps.up)});
}
void activate_gelu(Queue& queue, Rows values, const arithmetic::GeluSeries& series) {
  update(queue, values, values, Gelu{series});
}
void apply_sigmoid_gate(Queue& queue, Rows logits, Rows values) { update(queue, logits, values, SigmoidGate()); }

void rotate(Queue& queue, Rows turns, Rows values, size_t head_width) {
  queue.launch(rotate_pairs, cell_grid(values), {turns, values, head_width});
}

void rms_norm(Queue& queue, Rows input, const float* weight, float epsilon, Rows output) {
  queue.launch(normalize_rows, row_grid(output, 0), {input, weight, epsilon, output});
}

void mix_residuals(Queue& queue, std::span<const Rows> sources, const float* query, float epsilon, Rows output) {
  Mix mix{{}, static_cast<uint32_t>(sources.size()), query, epsilon, output};
  queue.fill(mix.sources, sources);
  queue.launch(mix_rows, row_grid(output, round_up(sources.size(), 4)), mix);
}

void sum_rows(Queue& queue, Rows input, std::span<const WeightedRow> terms, Rows output) {
  if (output.count == 0) return;
  const size_t row_terms = terms.size() / output.count;
  const size_t round_rows = kMostListBytes / sizeof(WeightedRow) / std::max<size_t>(row_terms, 1);
  for (size_t first = 0; first < output.count; first += round_rows) {
    Sum sum{input, {}, row_terms, output.rows(first, std::min(round_rows, output.count - first))};
    queue.fill(sum.terms, terms.subspan(first * row_terms, sum.output.count * row_terms));
    queue.launch(sum_terms, cell_grid(sum.output), sum);
  }
}

}  // namespace millrace::cuda
