#include "gpu_bench.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/floats.h"
#include "base/stopwatch.h"
#include "base/units.h"
#include "benchmarks.h"
#include "compute/cuda/search.h"
#include "compute/packed_bf16.h"

namespace millrace {
namespace {

constexpr size_t kCycledBytes = 1900 * kMiB;
constexpr size_t kMaxCopies = 256;
constexpr size_t kRounds = 7;
constexpr double kLeastRoundSeconds = 0.005;
constexpr size_t kHeads = 96;
constexpr size_t kHeadWidth = 128;

GpuWork once(GpuBench& bench, const std::function<void(Backend&)>& operation) {
  return {&bench.backend(), [operation, &backend = bench.backend()] {
            operation(backend);
            return size_t{1};
          }};
}

LayerOperation packed_product(size_t outputs, size_t columns) {
  return {fmt::format("Packed {} x {}, 1 row", outputs, columns), [=](GpuBench& bench) {
            const std::vector<std::byte> bf16 = bench.random_bf16(outputs * columns);
            const auto packed = pack_bf16({WeightFormat::kBf16, outputs, columns, bf16.data()}).value_or(bf16);
            const std::vector<Matrix> copies = bench.place_copies(WeightFormat::kPackedBf16, outputs, columns, packed);
            return bench.products(copies, bench.random_rows(1, columns), bench.random_rows(1, outputs));
          }};
}

// The operation gets six rows, and a vector of their width.
LayerOperation on_one_row(const char* what,
                          void (*operation)(Backend&, std::span<const Rows> rows, const float* vector)) {
  return {fmt::format("{}, 1 row", what), [=](GpuBench& bench) {
            std::vector<Rows> rows(7);
            for (Rows& row : rows) row = bench.random_rows(1, kHiddenWidth);
            return once(bench,
                        [=](Backend& backend) { operation(backend, std::span(rows).first(6), rows.back().data); });
          }};
}

LayerOperation kda(size_t rows) {
  return {fmt::format("KDA, {}", rows_text(rows)), [=](GpuBench& bench) {
            KdaWeights weights{kHeads, kHeadWidth, 4, -5};
            weights.conv = weights.decay_bias = weights.decay_rate = bench.random_rows(4, 3 * weights.width()).data;
            const Rows input = bench.random_rows(rows, weights.input_width());
            const Rows output = bench.random_rows(rows, weights.width());
            const KdaSequence sequence{0, rows, rows, bench.random_rows(1, weights.state_floats()).data};
            return once(bench, [=](Backend& backend) { backend.run_kda(weights, input, {&sequence, 1}, output); });
          }};
}

LayerOperation attention(size_t rows, size_t positions) {
  return {fmt::format("Latent attention, {} on {} positions", rows_text(rows), positions), [=](GpuBench& bench) {
            constexpr size_t kLatentWidth = 512;
            constexpr size_t kExpandedWidth = kHeads * 2 * kHeadWidth;
            const Matrix expansion{WeightFormat::kBf16, kExpandedWidth, kLatentWidth,
                                   bench.place(bench.random_bf16(kExpandedWidth * kLatentWidth))};
            const AttentionWeights weights{kHeads, kHeadWidth, 64, kHeadWidth, expansion};
            const Rows entries = bench.random_rows(positions, weights.entry_width());
            std::vector<float*> pages;
            for (size_t first = 0; first < positions; first += kPagePositions) pages.push_back(entries.row(first));
            const Rows queries = bench.random_rows(rows, kHeads * (kHeadWidth + weights.shared_key_width));
            const Rows output = bench.random_rows(rows, kHeads * kHeadWidth);
            return once(bench, [=](Backend& backend) {
              backend.attend(weights, queries, std::vector<AttentionContext>(rows, {pages, positions}), output);
            });
          }};
}

}  // namespace

std::vector<double> time_seconds(const std::vector<GpuWork>& works) {
  std::vector<std::vector<double>> rounds(works.size());
  for (size_t turn = 0; turn < kRounds * works.size(); ++turn) {
    const GpuWork& work = works[turn % works.size()];
    const Stopwatch warm_up;
    work.queue();
    work.backend->finish();
    const auto repeats = 1 + static_cast<size_t>(kLeastRoundSeconds / warm_up.seconds());
    const Stopwatch time;
    size_t times = 0;
    for (size_t repeat = 0; repeat < repeats; ++repeat) times += work.queue();
    work.backend->finish();
    rounds[turn % works.size()].push_back(time.seconds() / static_cast<double>(times));
  }
  std::vector<double> medians(works.size());
  std::transform(rounds.begin(), rounds.end(), medians.begin(), median);
  return medians;
}

std::byte* GpuBench::place(std::span<const std::byte> bytes) {
  std::byte* address = buffers_.emplace_back(backend_.allocate(bytes.size()))->address();
  backend_.upload(bytes, address);
  return address;
}

Rows GpuBench::random_rows(size_t count, size_t width) {
  std::vector<float> values(count * width);
  for (float& value : values) value = static_cast<float>(2 * random_.uniform() - 1);
  return Rows::dense(place(std::as_bytes(std::span(values))), count, width);
}

std::vector<Matrix> GpuBench::place_copies(WeightFormat format, size_t rows, size_t columns,
                                           std::span<const std::byte> bytes) {
  std::byte* first = place(bytes);
  const size_t stride = round_up(bytes.size(), 256);
  const size_t count = std::min<size_t>(divide_up(kCycledBytes, stride), kMaxCopies);
  std::byte* memory = buffers_.emplace_back(backend_.allocate(count * stride))->address();
  std::vector<Matrix> copies;
  for (size_t index = 0; index < count; ++index) {
    backend_.copy(Rows::dense(first, 1, bytes.size() / sizeof(float)),
                  Rows::dense(memory + index * stride, 1, bytes.size() / sizeof(float)));
    copies.push_back(Matrix::over(format, rows, columns, memory + index * stride));
  }
  backend_.finish();
  return copies;
}

std::vector<float> GpuBench::download(Rows dense) {
  std::vector<float> values(dense.count * dense.width);
  backend_.download(dense.data, std::as_writable_bytes(std::span(values)));
  return values;
}

std::vector<std::byte> GpuBench::random_bf16(size_t count) {
  std::vector<std::byte> bytes(2 * count);
  for (uint16_t& weight : std::span(reinterpret_cast<uint16_t*>(bytes.data()), count)) {
    const uint64_t bits = random_.next();
    int32_t sum = 0;
    for (size_t part = 0; part < 4; ++part) sum += static_cast<int16_t>(bits >> 16 * part);
    weight = truncate_to_bf16(static_cast<float>(sum) * 5e-7F);
  }
  return bytes;
}

std::vector<std::byte> GpuBench::random_mxfp4(size_t count) {
  std::vector<std::byte> bytes(count / 2 + count / kMxfp4BlockColumns);
  for (size_t index = 0; index < bytes.size(); ++index)
    bytes[index] = static_cast<std::byte>(index < count / 2 ? random_.next() : 118 + random_.below(4));
  return bytes;
}

GpuWork GpuBench::products(std::span<const Matrix> matrices, Rows input, Rows output) {
  return {&backend_, [=, &backend = backend_, all = std::vector(matrices.begin(), matrices.end())] {
            for (const Matrix& weights : all) backend.multiply(weights, input, output);
            return all.size();
          }};
}

GpuWork GpuBench::experts(std::span<const Matrix> matrices, Rows input, Rows output) {
  const auto input_rows = std::make_shared<std::vector<uint32_t>>(input.count);
  std::iota(input_rows->begin(), input_rows->end(), 0);
  std::vector<ExpertWork> work;
  for (size_t first = 0; first + 3 <= matrices.size(); first += 3) {
    work.push_back(
        {matrices[first], matrices[first + 1],
         Matrix::over(WeightFormat::kMxfp4, kExpertLatentWidth, kExpertInnerWidth, matrices[first + 2].values),
         *input_rows, output.rows(work.size() % kExpertsPerToken * input.count, input.count)});
  }
  return {&backend_, [work, input, input_rows, &backend = backend_] {
            const size_t calls = work.size() / kExpertsPerToken;
            for (size_t call = 0; call < calls; ++call)
              backend.run_experts(std::span(work).subspan(call * kExpertsPerToken, kExpertsPerToken), input, {4, 25});
            return calls;
          }};
}

std::vector<LayerOperation> layer_operations() {
  using Six = std::span<const Rows>;
  return {packed_product(kHiddenWidth, kHeads * kHeadWidth),
          packed_product(6144, kHiddenWidth),
          packed_product(3584, kHiddenWidth),
          packed_product(896, kHiddenWidth),
          packed_product(128, kHiddenWidth),
          on_one_row("An addition", [](Backend& on, Six rows, const float*) { on.add(rows[1], rows[0]); }),
          on_one_row("A norm",
                     [](Backend& on, Six rows, const float* weight) { on.rms_norm(rows[1], weight, 1e-5F, rows[0]); }),
          on_one_row("A mix of 5 residuals",
                     [](Backend& on, Six rows, const float* query) {
                       on.mix_residuals(rows.subspan(1), query, 1e-5F, rows[0]);
                     }),
          on_one_row("Routing with its read-back",
                     [](Backend& on, Six rows, const float* bias) {
                       on.route({bias, 16, 1}, rows[1].columns(0, 896));
                     }),
          kda(1),
          kda(512),
          attention(1, 128),
          attention(1, 32768),
          attention(512, 4096)};
}

int usable_cuda_gpu() {
  const GpuSearch search = find_gpu();
  if (!search.ordinal) fail("{}; {}", search.reason, search.remedy);
  return *search.ordinal;
}

}  // namespace millrace
