// A workgroup chooses one row's experts.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(local_size_x = 256) in;

layout(push_constant) uniform Routing {
  Rows logits;
  Address choice_bias;
  Address routes;  // Each is an expert, its weight and its score.
  uint choices;
  float scaling_factor;
} routing;

const uint kThreads = 256;
const uint kMostExperts = 3072;
const uint kBuckets = 64;

shared uint keys[kMostExperts];
shared uint candidates[kMostExperts];
shared uint bucket_bests[kBuckets];
shared uint best[kThreads];
shared uint ascending[kThreads];
shared float scores[kThreads];  // Of those.
shared uint least_key;
shared uint candidate_count;
shared uint has_nan;

// Orders as the floats do, and is never 0.
uint key_of(float rank) {
  uint bits = floatBitsToUint(rank);
  return (bits & 0x7fffffffu) > 0x7f800000u ? 1u : bits >> 31 != 0u ? ~bits : bits | 0x80000000u;
}

float score_of(uint expert) { return sigmoid(Floats(row_of(routing.logits, gl_WorkGroupID.x)).at[expert]); }
float rank_of(uint expert) { return score_of(expert) + Floats(routing.choice_bias).at[expert]; }

void main() {
  uint thread = gl_LocalInvocationID.x;
  uint experts = routing.logits.width;
  if (thread < kBuckets) bucket_bests[thread] = 0u;
  if (thread == 0u) least_key = candidate_count = has_nan = 0u;
  barrier();
  for (uint expert = thread; expert < experts; expert += kThreads) {
    keys[expert] = key_of(rank_of(expert));
    atomicMax(bucket_bests[expert % kBuckets], keys[expert]);
    if (keys[expert] == 1u) atomicOr(has_nan, 1u);
  }
  barrier();
  // No chosen key is below one that as many buckets reach as there are choices.
  if (thread < kBuckets) {
    uint reaching = 0u;
    for (uint bucket = 0; bucket < kBuckets; ++bucket)
      reaching += bucket_bests[bucket] >= bucket_bests[thread] ? 1u : 0u;
    if (reaching >= routing.choices) atomicMax(least_key, bucket_bests[thread]);
  }
  barrier();
  for (uint expert = thread; expert < experts; expert += kThreads) {
    if (keys[expert] >= least_key) candidates[atomicAdd(candidate_count, 1u)] = expert;
  }
  barrier();
  for (uint index = thread; index < candidate_count; index += kThreads) {
    uint expert = candidates[index];
    uint before = 0u;
    for (uint other_index = 0; other_index < candidate_count; ++other_index) {
      uint other = candidates[other_index];
      before += keys[other] > keys[expert] || (keys[other] == keys[expert] && other < expert) ? 1u : 0u;
    }
    if (before < routing.choices) best[before] = expert;
  }
  barrier();
  if (thread < routing.choices) {
    uint lower = 0u;
    for (uint other = 0; other < routing.choices; ++other) lower += best[other] < best[thread] ? 1u : 0u;
    ascending[lower] = best[thread];
    scores[lower] = score_of(best[thread]);
  }
  barrier();
  if (thread >= routing.choices) return;
  float total = has_nan != 0u ? not_a_number() : 0.0;
  for (uint index = 0; index < routing.choices; ++index) total += scores[index];
  uint expert = ascending[thread];
  WrittenWords route = WrittenWords(past_floats(routing.routes, gl_WorkGroupID.x * routing.choices + thread, 3u));
  route.at[0] = expert;
  route.at[1] = floatBitsToUint(product(routing.scaling_factor, product(scores[thread], reciprocal(total + 1e-20))));
  route.at[2] = floatBitsToUint(rank_of(expert));
}
