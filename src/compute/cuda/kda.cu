// Kimi Delta Attention as the plain recurrence. A block holds one head's state in registers.
#include "compute/cuda/device_math.cuh"

namespace millrace::cuda {
namespace {

// Narrower heads are padded with zeros.
constexpr uint32_t kMaxHeadWidth = 128;
// Several threads share a value column of the state. Each has the keys of one chain of its sums.
constexpr uint32_t kThreadKeys = arithmetic::kChainTerms;
constexpr uint32_t kColumnThreads = kMaxHeadWidth / kThreadKeys;
constexpr uint32_t kThreadRuns = kThreadKeys / 4;
constexpr uint32_t kThreads = kMaxHeadWidth * kColumnThreads;
// Each warp prepares one of a batch's rows.
constexpr uint32_t kBatchRows = kThreads / kWarpLanes;
constexpr uint32_t kLaneChannels = kMaxHeadWidth / kWarpLanes;

struct Kda {
  KdaWeights weights;
  Rows input;
  List<KdaSequence, 8> sequences;
  Rows output;
};

// A value for each key. Gaps put the threads of a column on different banks.
struct alignas(16) ByKey {
  float chains[kColumnThreads][kThreadKeys + 4];

  __device__ float& operator[](uint32_t key) { return chains[key / kThreadKeys][key % kThreadKeys]; }
};

// One position's operands.
struct Step {
  ByKey query;
  ByKey key;
  ByKey decay;
  float value[kMaxHeadWidth];
  float update_rate;
};

// One head of one sequence. Its state is the matrix [key][value], then the last inputs of q, k and v.
struct Head {
  const Kda& kda;
  KdaSequence sequence;
  uint32_t index;
  uint32_t width;
  uint32_t kept_rows;

  __device__ size_t all_width() const { return kda.weights.heads * width; }
  __device__ float* matrix() const { return sequence.state + size_t{index} * width * (width + 3 * kept_rows); }
  __device__ size_t column_of(uint32_t part) const { return part * all_width() + index * width; }
  // The inputs that were kept from earlier passes, then this pass's.
  __device__ float* window(uint32_t part, size_t row) const {
    return row < kept_rows ? matrix() + (width + part * kept_rows + row) * width
                           : row_of(kda.input, sequence.first_row + row - kept_rows) + column_of(part);
  }
};

__device__ void prepare_step(const Head& head, size_t row, Step& step) {
  using arithmetic::kKdaNormEpsilon;
  using arithmetic::reciprocal_root;
  const KdaWeights& weights = head.kda.weights;
  float mixed[3][kLaneChannels] = {};
  for (uint32_t tap = 0; tap <= head.kept_rows; ++tap) {
#pragma unroll
    for (uint32_t part = 0; part < 3; ++part) {
      const float* taps = weights.conv + tap * 3 * head.all_width() + head.column_of(part);
      const float* inputs = head.window(part, row + tap);
#pragma unroll
      for (uint32_t index = 0; index < kLaneChannels; ++index) {
        const uint32_t channel = index * kWarpLanes + lane_index();
        const bool exists = channel < head.width;
        mixed[part][index] = fmaf(exists ? taps[channel] : 0, exists ? inputs[channel] : 0, mixed[part][index]);
      }
    }
  }
  float squares[3][kLaneChannels];
#pragma unroll
  for (uint32_t index = 0; index < 3 * kLaneChannels; ++index) {
    float& value = mixed[index / kLaneChannels][index % kLaneChannels];
    value *= sigmoid(value);
    squares[index / kLaneChannels][index % kLaneChannels] = value * value;
  }
  const float query_factor =
      reciprocal_root((finish_row_sum(squares[0]) + kKdaNormEpsilon) * static_cast<float>(head.width));
  const float key_factor = reciprocal_root(finish_row_sum(squares[1]) + kKdaNormEpsilon);
  const float* input = row_of(head.kda.input, head.sequence.first_row + row);
#pragma unroll
  for (uint32_t index = 0; index < kLaneChannels; ++index) {
    const uint32_t channel = index * kWarpLanes + lane_index();
    const float logit =
        channel < head.width ? input[head.column_of(3) + channel] + weights.decay_bias[head.column_of(0) + channel] : 0;
    step.query[channel] = mixed[0][index] * query_factor;
    step.key[channel] = mixed[1][index] * key_factor;
    step.value[channel] = mixed[2][index];
    step.decay[channel] = arithmetic::exp(weights.gate_lower_bound * sigmoid(weights.decay_rate[head.index] * logit));
  }
  if (lane_index() == 0) step.update_rate = sigmoid(input[4 * head.all_width() + head.index]);
}

// A thread's part of one column of the matrix.
class Cells {
 public:
  __device__ static uint32_t column() { return threadIdx.x / kColumnThreads; }

  __device__ void load(const Head& head) {
    for_each_cell(head, [](float& cell, const float& stored) { cell = stored; });
  }
  __device__ void store(const Head& head) {
    for_each_cell(head, [](const float& cell, float& stored) { stored = cell; });
  }

  // Returns the column's output.
  __device__ float advance(const Step& step) {
    Run keys[kThreadRuns];
    float recalled = 0;
#pragma unroll
    for (uint32_t run = 0; run < kThreadRuns; ++run) {
      const Run decay = run_of(step.decay, run);
      keys[run] = run_of(step.key, run);
#pragma unroll
      for (uint32_t index = 0; index < 4; ++index) {
        cells_[run].at[index] = arithmetic::decayed(cells_[run].at[index], decay.at[index]);
        recalled = fmaf(cells_[run].at[index], keys[run].at[index], recalled);
      }
    }
    const float update = step.update_rate * (step.value[column()] - column_sum(recalled));
    float result = 0;
#pragma unroll
    for (uint32_t run = 0; run < kThreadRuns; ++run) {
      const Run query = run_of(step.query, run);
#pragma unroll
      for (uint32_t index = 0; index < 4; ++index) {
        cells_[run].at[index] = fmaf(keys[run].at[index], update, cells_[run].at[index]);
        result = fmaf(cells_[run].at[index], query.at[index], result);
      }
    }
    return column_sum(result);
  }

 private:
  struct alignas(16) Run {
    float at[4];
  };

  __device__ static uint32_t first_key(uint32_t run) { return threadIdx.x % kColumnThreads * kThreadKeys + run * 4; }
  __device__ static Run run_of(const ByKey& values, uint32_t run) {
    return *reinterpret_cast<const Run*>(values.chains[threadIdx.x % kColumnThreads] + run * 4);
  }
  __device__ static float column_sum(float chain) {
    float total = 0;
#pragma unroll
    for (uint32_t thread = 0; thread < kColumnThreads; ++thread)
      total += __shfl_xor_sync(kAllLanes, chain, threadIdx.x % kColumnThreads ^ thread);
    return total;
  }

  template <typename Visit>
  __device__ void for_each_cell(const Head& head, Visit visit) {
    float* matrix = head.matrix();
#pragma unroll
    for (uint32_t index = 0; index < 4 * kThreadRuns; ++index) {
      const uint32_t key = first_key(index / 4) + index % 4;
      if (key < head.width && column() < head.width)
        visit(cells_[index / 4].at[index % 4], matrix[key * head.width + column()]);
    }
  }

  Run cells_[kThreadRuns] = {};
};

__global__ void __launch_bounds__(kThreads, 1) run_heads(const __grid_constant__ Kda kda) {
  auto* steps = reinterpret_cast<Step*>(shared_memory());
  const Head head{kda, kda.sequences[blockIdx.y], blockIdx.x, static_cast<uint32_t>(kda.weights.head_width),
                  static_cast<uint32_t>(kda.weights.conv_taps - 1)};
  prefetch_floats(head.matrix(), head.width * (head.width + 3 * head.kept_rows));
  prefetch_floats(kda.weights.decay_bias + head.column_of(0), head.width);
  for (uint32_t part = 0; part < 3 * kda.weights.conv_taps; ++part)
    prefetch_floats(kda.weights.conv + head.column_of(part), head.width);
  begin_kernel();
  const KdaSequence& sequence = head.sequence;
  const bool has_columns = warp_index() * kWarpLanes / kColumnThreads < head.width;
  Cells cells;
  cells.load(head);
  for (size_t first = 0; first < sequence.row_count; first += kBatchRows) {
    if (first + warp_index() < sequence.row_count) prepare_step(head, first + warp_index(), steps[warp_index()]);
    __syncthreads();
    for (size_t row = first; has_columns && row < first + kBatchRows && row < sequence.row_count; ++row) {
      const float result = cells.advance(steps[row - first]);
      if (threadIdx.x % kColumnThreads == 0 && Cells::column() < head.width)
        row_of(kda.output, sequence.first_row + row)[head.column_of(0) + Cells::column()] = result;
      if (row + 1 == sequence.committed_rows) cells.store(head);
    }
    __syncthreads();
  }
  const uint32_t part = threadIdx.x / kMaxHeadWidth;
  const uint32_t channel = threadIdx.x % kMaxHeadWidth;
  for (size_t row = 0; part < 3 && channel < head.width && row < head.kept_rows; ++row)
    head.window(part, row)[channel] = head.window(part, row + sequence.committed_rows)[channel];
}

}  // namespace

void run_kda(Queue& queue, const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output) {
  check_gpu_limit(weights.head_width, kMaxHeadWidth, "channels in a KDA head");
  Kda kda{weights, input, {}, output};
  queue.fill(kda.sequences, sequences);
  queue.launch(
      run_heads,
      {.x = weights.heads, .y = sequences.size(), .threads = kThreads, .shared_bytes = kBatchRows * sizeof(Step)}, kda);
}

}  // namespace millrace::cuda
