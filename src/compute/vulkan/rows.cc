// The operations on whole rows: cells.comp, norms.comp and route.comp.
#include "compute/vulkan/operations.h"

namespace millrace::vulkan {
namespace {

using arithmetic::SoftCap;

constexpr size_t kRowThreads = 256;

enum CellOperation : uint8_t { kCopy, kAdd, kActivateGlu, kApplySigmoidGate, kRotate, kSumRows, kActivateGelu };

struct Cells {
  KernelRows source;
  KernelRows target;
  VkDeviceAddress terms = 0;
  SoftCap gate_cap{};
  SoftCap up_cap{};
  uint32_t rows = 0;
  uint32_t count = 0;
  arithmetic::GeluSeries series{};
};

void change_cells(Queue& queue, CellOperation operation, size_t rows, Cells cells) {
  cells.rows = rows;
  queue.run(
      {"cells", {operation}},
      {std::min<size_t>(divide_up(cells.target.width, kRowThreads), kMostWorkgroups), std::min(rows, kMostWorkgroups)},
      cells);
}

enum NormOperation : uint8_t { kNormalize, kScoreSource, kMixSources };

struct Norms {
  KernelRows source;
  KernelRows target;
  VkDeviceAddress sources;
  VkDeviceAddress weights;
  float epsilon;
};

// Calls run(first, count) for all rows.
template <typename Run>
void in_rounds(size_t rows, size_t most_rows, Run run) {
  for (size_t first = 0; first < rows; first += most_rows) run(first, std::min(most_rows, rows - first));
}

}  // namespace

void copy(Queue& queue, KernelRows from, KernelRows to, size_t rows) { change_cells(queue, kCopy, rows, {from, to}); }

void add(Queue& queue, Rows from, Rows to) { change_cells(queue, kAdd, to.count, {from, to}); }

void activate_glu(Queue& queue, Rows gate, Rows up, GluCaps caps) {
  change_cells(queue, kActivateGlu, gate.count, {up, gate, 0, SoftCap::of(caps.gate), SoftCap::of(caps.up)});
}

void activate_gelu(Queue& queue, Rows values, const arithmetic::GeluSeries& series) {
  change_cells(queue, kActivateGelu, values.count, {.source = values, .target = values, .series = series});
}

void apply_sigmoid_gate(Queue& queue, Rows logits, Rows values) {
  change_cells(queue, kApplySigmoidGate, values.count, {logits, values});
}

void rotate(Queue& queue, Rows turns, Rows values, size_t head_width) {
  change_cells(queue, kRotate, values.count,
               {.source = turns, .target = values, .count = static_cast<uint32_t>(head_width)});
}

void sum_rows(Queue& queue, Rows input, std::span<const WeightedRow> terms, Rows output) {
  if (output.count == 0) return;
  const size_t row_terms = terms.size() / output.count;
  in_rounds(output.count, kMostListBytes / sizeof(WeightedRow) / std::max<size_t>(row_terms, 1),
            [&](size_t first, size_t count) {
              change_cells(queue, kSumRows, count,
                           {.source = input,
                            .target = output.rows(first, count),
                            .terms = queue.list(terms.subspan(first * row_terms, count * row_terms)),
                            .count = static_cast<uint32_t>(row_terms)});
            });
}

void rms_norm(Queue& queue, Rows input, const float* weight, float epsilon, Rows output) {
  in_rounds(output.count, kMostWorkgroups, [&](size_t first, size_t count) {
    queue.run({"norms", {kNormalize}}, {count},
              Norms{input.rows(first, count), output.rows(first, count), 0, address_of(weight), epsilon});
  });
}

void mix_residuals(Queue& queue, std::span<const Rows> sources, const float* query, float epsilon, Rows output) {
  in_rounds(output.count, kMostWorkgroups, [&](size_t first, size_t count) {
    std::vector<KernelRows> listed;
    listed.reserve(sources.size());
    for (const Rows& source : sources) listed.emplace_back(source.rows(first, count));
    const Rows scores = Rows::dense(queue.scratch(count * sources.size()), count, sources.size());
    const Norms norms{scores, output.rows(first, count), queue.list<KernelRows>(listed), address_of(query), epsilon};
    queue.run({"norms", {kScoreSource}}, {count, sources.size()}, norms);
    queue.run({"norms", {kMixSources}}, {count, divide_up(output.width, 4 * kRowThreads)}, norms);
  });
}

void route(Queue& queue, const RouterWeights& weights, Rows logits, VkDeviceAddress routes) {
  struct Routing {
    KernelRows logits;
    VkDeviceAddress choice_bias;
    VkDeviceAddress routes;
    uint32_t choices;
    float scaling_factor;
  };
  check_gpu_limit(logits.width, 3072, "experts in a layer");
  check_gpu_limit(weights.experts_per_row, kRowThreads, "experts for a token");
  in_rounds(logits.count, kMostWorkgroups, [&](size_t first, size_t count) {
    queue.run({"route"}, {count},
              Routing{logits.rows(first, count), address_of(weights.choice_bias),
                      routes + first * weights.experts_per_row * sizeof(Route),
                      static_cast<uint32_t>(weights.experts_per_row), weights.scaling_factor});
  });
}

}  // namespace millrace::vulkan
