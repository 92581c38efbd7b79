// KDA, plain attention, and latent attention split along the context. In the last, keys and values are never expanded:
// the expansion's key half is folded into the queries, and its value half is applied to the summed latents.
#include "compute/vulkan/operations.h"

namespace millrace::vulkan {
namespace {

struct KernelSequence {
  VkDeviceAddress state;
  uint32_t first_row;
  uint32_t row_count;
  uint32_t committed_rows;
};

struct Kda {
  KernelRows inputs;
  KernelRows results;
  VkDeviceAddress sequences;
  VkDeviceAddress conv;
  VkDeviceAddress decay_bias;
  VkDeviceAddress decay_rate;
  uint32_t heads;
  uint32_t width;
  uint32_t kept_rows;
  float gate_lower_bound;
};

struct Attention {
  KernelRows queries;
  VkDeviceAddress contexts;
  VkDeviceAddress pages;
  VkDeviceAddress latents;
  VkDeviceAddress sums;
  VkDeviceAddress scales;
  uint32_t heads;
  uint32_t key_width;
  uint32_t latent_width;
  uint32_t entry_width;
  float score_scale;
};

// The widths are one head's.
struct PlainHeads {
  KernelRows queries;
  KernelRows keys;
  KernelRows values;
  KernelRows results;
  uint32_t query_count;
  uint32_t positions;
  float score_scale;
};

uint32_t most_thread_heads(const Queue& queue) { return queue.device().adapter().has_many_registers ? 8 : 4; }

}  // namespace

void attend_plainly(Queue& queue, const PlainAttention& attention, Rows output) {
  const uint32_t thread_queries = output.count <= 8 ? 2 : most_thread_heads(queue);
  const size_t group_queries = size_t{4} * thread_queries;
  const double row_operations = 4.0 * static_cast<double>(attention.keys.count * output.width);
  const auto groups_in_time = static_cast<size_t>(Queue::kMostSubmittedOperations / row_operations) / group_queries;
  const size_t most_rows = group_queries * std::clamp<size_t>(groups_in_time, 1, kMostWorkgroups);
  const auto head = [&](Rows rows) { return KernelRows(attention.head_of(rows, 0)); };
  for (size_t first = 0; first < output.count; first += most_rows) {
    const size_t count = std::min(most_rows, output.count - first);
    queue.run({"attend_plainly", {thread_queries}}, {divide_up(count, group_queries), attention.heads()},
              PlainHeads{head(attention.queries.rows(first, count)), head(attention.keys), head(attention.values),
                         head(output.rows(first, count)), static_cast<uint32_t>(count),
                         static_cast<uint32_t>(attention.keys.count),
                         arithmetic::reciprocal_root(static_cast<float>(attention.head_width))});
    queue.count_operations(row_operations * static_cast<double>(count));
  }
}

void run_kda(Queue& queue, const KdaWeights& weights, Rows input, std::span<const KdaSequence> sequences, Rows output) {
  check_gpu_limit(weights.head_width, 128, "channels in a KDA head");
  std::vector<KernelSequence> listed;
  listed.reserve(sequences.size());
  for (const auto& [first_row, row_count, committed_rows, state] : sequences) {
    listed.push_back({address_of(state), static_cast<uint32_t>(first_row), static_cast<uint32_t>(row_count),
                      static_cast<uint32_t>(committed_rows)});
  }
  const Kda kda{input,
                output,
                queue.list<KernelSequence>(listed),
                address_of(weights.conv),
                address_of(weights.decay_bias),
                address_of(weights.decay_rate),
                static_cast<uint32_t>(weights.heads),
                static_cast<uint32_t>(weights.head_width),
                static_cast<uint32_t>(weights.conv_taps - 1),
                weights.gate_lower_bound};
  queue.run({"kda", {0}}, {divide_up(weights.head_width, 32), weights.heads, listed.size()}, kda);
  queue.run({"kda", {1}}, {3, weights.heads, listed.size()}, kda);
  // Its steps follow each other, so they take about ten times as long as their arithmetic would.
  queue.count_operations(80.0 * static_cast<double>(input.count * weights.state_floats()));
}

void attend(Queue& queue, const AttentionWeights& weights, Rows queries, const AttentionRound& round, Rows output) {
  const auto& [heads, key_width, shared_key_width, value_width, expansion] = weights;
  const size_t latent_width = weights.latent_width();
  float* scratch = queue.scratch(round.scratch_floats());
  const Rows latents = Rows::dense(scratch + round.latents_offset_floats(), queries.count, heads * latent_width);
  std::vector<Job> folds;
  std::vector<Job> expansions;
  for (size_t head = 0; head < heads; ++head) {
    const size_t first_row = head * (key_width + value_width);
    const Rows own_latents = latents.columns(head * latent_width, latent_width);
    folds.push_back({expansion.row_range(first_row, key_width),
                     queries.columns(head * (key_width + shared_key_width), key_width), own_latents});
    expansions.push_back({expansion.row_range(first_row + key_width, value_width), own_latents,
                          output.columns(head * value_width, value_width)});
  }
  queue.begin_step();
  multiply_transposed(queue, folds);

  const Attention attention{queries,
                            queue.list<RoundContext>(round.contexts),
                            queue.list<const float*>(round.pages),
                            address_of(latents.data),
                            address_of(scratch + round.sums_offset_floats()),
                            address_of(scratch),
                            static_cast<uint32_t>(heads),
                            static_cast<uint32_t>(key_width),
                            static_cast<uint32_t>(latent_width),
                            static_cast<uint32_t>(weights.entry_width()),
                            arithmetic::reciprocal_root(static_cast<float>(key_width + shared_key_width))};
  // Few heads to a workgroup fill the GPU when there is little to do. Many share each page.
  const uint32_t thread_heads = round.parts * heads < 2048 ? 1 : most_thread_heads(queue);
  queue.run({"attend_parts", {thread_heads}},
            {divide_up(heads, size_t{4} * thread_heads), round.most_parts, queries.count}, attention);
  queue.run({"join_parts"}, {divide_up(latent_width, 128), heads, queries.count}, attention);
  for (const RoundContext& context : round.contexts)
    queue.count_operations(4.0 * static_cast<double>(context.positions * heads * weights.entry_width()));
  queue.begin_step();
  multiply(queue, expansions);
}

}  // namespace millrace::vulkan
