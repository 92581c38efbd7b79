#include "gpu_bench.h"

#include "base/error.h"
#include "base/floats.h"
#include "base/stopwatch.h"
#include "compute/cuda/gpu.h"

namespace millrace {
namespace {

constexpr size_t kCycledBytes = 2 * kGiB;
constexpr size_t kMaxCopies = 256;
constexpr size_t kRounds = 7;
constexpr double kLeastRoundSeconds = 0.005;

int usable_gpu() {
  const GpuSearch search = find_gpu();
  if (!search.ordinal) fail("{}; {}", search.reason, search.remedy);
  return *search.ordinal;
}

}  // namespace

GpuBench::GpuBench() : backend_(usable_gpu(), Cancellation::never()) {}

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
  const std::byte* first = place(bytes);
  const size_t stride = round_up(bytes.size(), 256);
  const size_t count = std::min<size_t>(divide_up(kCycledBytes, stride), kMaxCopies);
  std::byte* memory = buffers_.emplace_back(backend_.allocate(count * stride))->address();
  std::vector<Matrix> copies;
  for (size_t index = 0; index < count; ++index) {
    cuda::copy_bytes(backend_.queue(), first, memory + index * stride, bytes.size());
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

std::vector<double> GpuBench::time_seconds(const std::vector<Work>& works) {
  std::vector<std::vector<double>> rounds(works.size());
  for (size_t turn = 0; turn < kRounds * works.size(); ++turn) {
    const Work& work = works[turn % works.size()];
    const Stopwatch warm_up;
    work();
    backend_.finish();
    const auto repeats = 1 + static_cast<size_t>(kLeastRoundSeconds / warm_up.seconds());
    const Stopwatch time;
    size_t times = 0;
    for (size_t repeat = 0; repeat < repeats; ++repeat) times += work();
    backend_.finish();
    rounds[turn % works.size()].push_back(time.seconds() / static_cast<double>(times));
  }
  std::vector<double> medians;
  for (std::vector<double>& seconds : rounds) {
    std::sort(seconds.begin(), seconds.end());
    medians.push_back(seconds[kRounds / 2]);
  }
  return medians;
}

}  // namespace millrace
