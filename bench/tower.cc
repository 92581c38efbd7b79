// A screenshot through the released vision tower, with random weights in memory.
#include <map>

#include "base/checksum.h"
#include "base/floats.h"
#include "base/stopwatch.h"
#include "benchmarks.h"
#include "engine/images/prepare.h"
#include "measure/floor.h"
#include "measure/synth/synth.h"

namespace millrace {

void report_tower(std::string_view device) {
  const ModelConfig model = released_config();
  const VisionConfig vision = released_vision_config(model);
  const TowerConfig& tower = vision.tower;
  std::map<std::string, std::vector<std::byte>> weights;
  for (const TensorSpec& tensor : all_tower_tensors(tower)) {
    const std::span bytes(weights[tensor.name] = std::vector<std::byte>(tensor.size_bytes()));
    for (size_t offset = 0; offset < bytes.size(); offset += kSynthPieceBytes)
      generate_weights(model, 1, tensor, offset,
                       bytes.subspan(offset, std::min<size_t>(kSynthPieceBytes, bytes.size() - offset)));
  }
  const Processors processors = open_processors(DeviceOptions{device}, Cancellation::never());
  Backend& backend = *processors.main;
  const auto peak = [&] {
    return measure_ceilings(processors, Cancellation::never(), [](double) {}).operations_per_second;
  };
  fmt::print("The vision tower on {}; random weights\n", backend.description());

  for (const auto& [width, height] : {std::pair<size_t, size_t>{640, 480}, {1920, 1080}}) {
    const PatchGrid grid = prepared_size(vision, width, height).grid;
    std::vector<uint8_t> pixels(grid.patches() * tower.patch_width());
    for (size_t index = 0; index < pixels.size(); ++index) pixels[index] = static_cast<uint8_t>(index * index % 251);
    const auto buffer = backend.allocate(grid.tokens() * tower.output_width * sizeof(float));
    const auto read = [&](const TensorSpec& tensor, std::span<std::byte> bytes) {
      std::ranges::copy(weights.at(tensor.name), bytes.begin());
    };
    const double peak_before = peak();
    const Stopwatch time;
    run_tower(tower, backend, {grid, pixels, read}, Rows::dense(buffer->address(), grid.tokens(), tower.output_width));
    const double seconds = time.seconds();
    const double best_peak = std::max(peak_before, peak());

    std::vector<float> rows(grid.tokens() * tower.output_width);
    backend.download(buffer->address(), std::as_writable_bytes(std::span(rows)));
    require(all_finite(rows), "the timed rows are numbers");
    const double rate = tower_operations(tower, grid) / seconds;
    fmt::print("  {} x {}, {} patches in {}: {:.2f} s, {:.0f} GFLOP/s (ceiling {:.0f}); rows {:016x}\n", width, height,
               grid.patches(), format_bytes(tower_backend_bytes(tower, grid)), seconds, rate / 1e9, best_peak / 1e9,
               checksum_of(std::as_bytes(std::span(rows))));
    print_ratio(rate / best_peak, "the FMA peak");
  }
}

}  // namespace millrace
