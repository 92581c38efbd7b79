#include "compute/cuda/device_math.cuh"

namespace millrace::cuda {
namespace {

constexpr size_t kMaxThreads = 1024;

struct Routing {
  RouterWeights weights;
  Rows logits;
  Route* routes;
};

// Orders as the floats do, and is never 0.
__device__ uint32_t key_of(float rank) {
  const uint32_t bits = __float_as_uint(rank);
  return isnan(rank) ? 1 : bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

// No chosen key is below this, since as many warps as there are choices have one that reaches it.
__device__ uint32_t least_candidate(const uint32_t* warp_bests, uint32_t choices) {
  const uint32_t warps = blockDim.x / kWarpLanes;
  const uint32_t own = lane_index() < warps ? warp_bests[lane_index()] : 0;
  uint32_t reaching = 0;
  for (uint32_t warp = 0; warp < warps; ++warp) reaching += warp_bests[warp] >= own ? 1 : 0;
  return __reduce_max_sync(kAllLanes, reaching >= choices ? own : 0);
}

// By a whole warp: how many experts come before this one.
__device__ uint32_t place_of(uint32_t expert, const uint32_t* keys, uint32_t experts) {
  const uint32_t key = keys[expert];
  uint32_t before = 0;
#pragma unroll 7
  for (uint32_t other = lane_index(); other < experts; other += kWarpLanes)
    before += keys[other] > key || (keys[other] == key && other < expert) ? 1 : 0;
  return __reduce_add_sync(kAllLanes, before);
}

// Each warp places its own candidates, which are one or two. Lists the chosen experts, the best first.
__device__ void choose(const uint32_t* keys, uint32_t experts, uint32_t least_key, uint32_t choices, uint32_t* best) {
  for (uint32_t first = warp_index() * kWarpLanes; first < experts; first += blockDim.x) {
    const bool is_candidate = first + lane_index() < experts && keys[first + lane_index()] >= least_key;
    for (uint32_t lanes = __ballot_sync(kAllLanes, is_candidate); lanes != 0; lanes &= lanes - 1) {
      const uint32_t expert = first + __popc(~lanes & (lanes - 1));
      const uint32_t place = place_of(expert, keys, experts);
      if (place < choices && lane_index() == 0) best[place] = expert;
    }
  }
}

__global__ void __launch_bounds__(kMaxThreads) route_rows(const __grid_constant__ Routing routing) {
  prefetch_floats(routing.weights.choice_bias, routing.logits.width);
  begin_kernel();
  const RouterWeights& weights = routing.weights;
  const auto experts = static_cast<uint32_t>(routing.logits.width);
  auto* scores = reinterpret_cast<float*>(shared_memory());
  auto* keys = reinterpret_cast<uint32_t*>(scores + experts);
  const auto choices = static_cast<uint32_t>(weights.experts_per_row);
  uint32_t* best = keys + experts;
  uint32_t* chosen = best + choices;
  uint32_t* warp_bests = chosen + choices;
  uint32_t best_key = 0;
  bool has_nan = false;
  for (uint32_t expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    scores[expert] = sigmoid(row_of(routing.logits, blockIdx.x)[expert]);
    const float rank = scores[expert] + weights.choice_bias[expert];
    keys[expert] = key_of(rank);
    best_key = max(best_key, keys[expert]);
    has_nan |= isnan(rank);
  }
  best_key = __reduce_max_sync(kAllLanes, best_key);
  if (lane_index() == 0) warp_bests[warp_index()] = best_key;
  has_nan = __syncthreads_or(has_nan ? 1 : 0) != 0;
  choose(keys, experts, least_candidate(warp_bests, choices), choices, best);
  __syncthreads();
  if (warp_index() > 0) return;

  for (uint32_t index = lane_index(); index < choices; index += kWarpLanes) {
    uint32_t lower = 0;
    for (uint32_t other = 0; other < choices; ++other) lower += best[other] < best[index] ? 1 : 0;
    chosen[lower] = best[index];
  }
  __syncwarp();
  float total = has_nan ? NAN : 0;
  for (uint32_t index = 0; index < choices; ++index) total += scores[chosen[index]];
  for (uint32_t index = lane_index(); index < choices; index += kWarpLanes) {
    const uint32_t expert = chosen[index];
    routing.routes[blockIdx.x * choices + index] = {
        expert, arithmetic::route_weight(scores[expert], total, weights.scaling_factor),
        scores[expert] + weights.choice_bias[expert]};
  }
}

}  // namespace

void route(Queue& queue, const RouterWeights& weights, Rows logits, Route* routes) {
  const Grid grid{.x = logits.count,
                  .threads = std::min<size_t>(round_up(logits.width, kWarpLanes), kMaxThreads),
                  .shared_bytes = (2 * (logits.width + weights.experts_per_row) + kWarpLanes) * sizeof(float)};
  queue.launch(route_rows, grid, {weights, logits, routes});
}

}  // namespace millrace::cuda
