#include "backend/cuda/device_math.cuh"

namespace millrace::cuda {
namespace {

constexpr size_t kMaxThreads = 1024;
constexpr uint32_t kTaken = 0;

struct Routing {
  RouterWeights weights;
  Rows logits;
  Route* routes;
};

// Orders as the floats do, and is never kTaken.
__device__ uint32_t key_of(float rank) {
  const uint32_t bits = __float_as_uint(rank);
  return isnan(rank) ? 1 : bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

// One warp takes the best remaining key, once for each choice.
__device__ void take_best(uint32_t* keys, uint32_t experts, size_t choices) {
  for (size_t choice = 0; choice < choices; ++choice) {
    uint32_t best_key = kTaken;
    uint32_t best = 0;
#pragma unroll 7
    for (uint32_t expert = lane_index(); expert < experts; expert += kWarpLanes) {
      const uint32_t key = keys[expert];
      if (key > best_key) best = expert;
      best_key = max(key, best_key);
    }
    const bool has_best = best_key == __reduce_max_sync(kAllLanes, best_key);
    const uint32_t winner = __reduce_min_sync(kAllLanes, has_best ? best : experts);
    if (winner % kWarpLanes == lane_index()) keys[winner] = kTaken;
  }
}

__global__ void __launch_bounds__(kMaxThreads) route_rows(const __grid_constant__ Routing routing) {
  begin_kernel();
  const RouterWeights& weights = routing.weights;
  const auto experts = static_cast<uint32_t>(routing.logits.width);
  auto* scores = reinterpret_cast<float*>(shared_memory());
  auto* keys = reinterpret_cast<uint32_t*>(scores + experts);
  uint32_t* chosen = keys + experts;
  bool has_nan = false;
  for (uint32_t expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    scores[expert] = sigmoid(row_of(routing.logits, blockIdx.x)[expert]);
    const float rank = scores[expert] + weights.choice_bias[expert];
    keys[expert] = key_of(rank);
    has_nan |= isnan(rank);
  }
  has_nan = __syncthreads_or(has_nan ? 1 : 0) != 0;
  if (warp_index() > 0) return;

  take_best(keys, experts, weights.experts_per_row);
  uint32_t listed = 0;
  for (uint32_t first = 0; first < experts; first += kWarpLanes) {
    const uint32_t expert = first + lane_index();
    const bool is_taken = expert < experts && keys[expert] == kTaken;
    const uint32_t takers = __ballot_sync(kAllLanes, is_taken);
    if (is_taken) chosen[listed + __popc(takers & ((1U << lane_index()) - 1))] = expert;
    listed += __popc(takers);
  }
  __syncwarp();
  float total = has_nan ? NAN : 0;
  for (uint32_t index = 0; index < listed; ++index) total += scores[chosen[index]];
  for (uint32_t index = lane_index(); index < listed; index += kWarpLanes) {
    const uint32_t expert = chosen[index];
    routing.routes[blockIdx.x * listed + index] = {expert, weights.scaling_factor * (scores[expert] / (total + 1e-20F)),
                                                   scores[expert] + weights.choice_bias[expert]};
  }
}

}  // namespace

void route(Queue& queue, const RouterWeights& weights, Rows logits, Route* routes) {
  const Grid grid{.x = logits.count,
                  .threads = std::min<size_t>(round_up(logits.width, kWarpLanes), kMaxThreads),
                  .shared_bytes = (2 * logits.width + weights.experts_per_row) * sizeof(float)};
  queue.launch(route_rows, grid, {weights, logits, routes});
}

}  // namespace millrace::cuda
