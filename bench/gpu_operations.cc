// Where the rest of a layer's time goes, at the released widths.
#include "base/error.h"
#include "compute/packed_bf16.h"
#include "gpu_bench.h"

namespace millrace {
namespace {

constexpr size_t kHiddenWidth = 7168;
constexpr size_t kHeads = 96;
constexpr size_t kHeadWidth = 128;

void report(GpuBench& bench, std::string_view what, const std::function<void()>& operation) {
  const auto twice = [&] {
    operation();
    operation();
    return size_t{2};
  };
  fmt::print("  {}: {:.1f} us\n", what, bench.time_seconds({twice})[0] * 1e6);
}

void report_packed_product(GpuBench& bench, size_t outputs, size_t columns) {
  const std::vector<std::byte> bf16 = bench.random_bf16(outputs * columns);
  const auto packed = pack_bf16({WeightFormat::kBf16, outputs, columns, bf16.data()}).value_or(bf16);
  const std::vector<Matrix> copies = bench.place_copies(WeightFormat::kPackedBf16, outputs, columns, packed);
  const Rows input = bench.random_rows(1, columns);
  const Rows output = bench.random_rows(1, outputs);
  size_t turn = 0;
  report(bench, fmt::format("Packed {} x {} ({}), 1 row", outputs, columns, format_bytes(packed.size())),
         [&] { bench.backend().multiply(copies[turn++ % copies.size()], input, output); });
  bench.clear();
}

void report_row_operations(GpuBench& bench) {
  Backend& backend = bench.backend();
  std::vector<Rows> rows(6);
  for (Rows& row : rows) row = bench.random_rows(1, kHiddenWidth);
  const float* weights = bench.random_rows(1, kHiddenWidth).data;
  report(bench, "An addition, 1 row", [&] { backend.add(rows[1], rows[0]); });
  report(bench, "A norm, 1 row", [&] { backend.rms_norm(rows[1], weights, 1e-5F, rows[0]); });
  report(bench, "A mix of 5 residuals, 1 row",
         [&] { backend.mix_residuals(std::span(rows).subspan(1), weights, 1e-5F, rows[0]); });
  report(bench, "Routing with its read-back, 1 row", [&] { backend.route({weights, 16, 1}, rows[1].columns(0, 896)); });
}

void report_kda(GpuBench& bench, size_t rows) {
  KdaWeights weights{kHeads, kHeadWidth, 4, -5};
  weights.conv = weights.decay_bias = weights.decay_rate = bench.random_rows(4, 3 * weights.width()).data;
  const Rows input = bench.random_rows(rows, weights.input_width());
  const Rows output = bench.random_rows(rows, weights.width());
  const KdaSequence sequence{0, rows, rows, bench.random_rows(1, weights.state_floats()).data};
  report(bench, fmt::format("KDA, {} row{}", rows, rows == 1 ? "" : "s"), [&] {
    bench.backend().run_kda(weights, input, {&sequence, 1}, output);
  });
}

void report_attention(GpuBench& bench, size_t rows, size_t positions) {
  constexpr size_t kLatentWidth = 512;
  constexpr size_t kExpandedWidth = kHeads * 2 * kHeadWidth;
  const AttentionWeights weights{kHeads,
                                 kHeadWidth,
                                 64,
                                 kHeadWidth,
                                 {WeightFormat::kBf16, kExpandedWidth, kLatentWidth,
                                  bench.place(bench.random_bf16(kExpandedWidth * kLatentWidth))}};
  const Rows entries = bench.random_rows(positions, weights.entry_width());
  std::vector<float*> pages;
  for (size_t first = 0; first < positions; first += kPagePositions) pages.push_back(entries.row(first));
  const std::vector<AttentionContext> contexts(rows, {pages, positions});
  const Rows queries = bench.random_rows(rows, kHeads * (kHeadWidth + weights.shared_key_width));
  const Rows output = bench.random_rows(rows, kHeads * kHeadWidth);
  report(bench, fmt::format("Latent attention, {} row{} on {} positions", rows, rows == 1 ? "" : "s", positions),
         [&] { bench.backend().attend(weights, queries, contexts, output); });
}

}  // namespace

void report_gpu_operations(GpuBench& bench) {
  report_packed_product(bench, kHiddenWidth, kHeads * kHeadWidth);
  for (const size_t outputs : {6144, 3584, 896, 128}) report_packed_product(bench, outputs, kHiddenWidth);
  report_row_operations(bench);
  for (const size_t rows : {1, 512}) report_kda(bench, rows);
  for (const size_t positions : {128, 32768}) report_attention(bench, 1, positions);
  report_attention(bench, 512, 4096);
  bench.clear();
}

}  // namespace millrace
