#include "engine/images/image_rows.h"

#include "base/stopwatch.h"
#include "engine/images/prepare.h"

namespace millrace {
namespace {

// A pass holds the rows of images of this many positions, or of one that has more.
constexpr size_t kMostHeldImagePositions = 8192;
constexpr double kQuietImageSeconds = 0.5;

}  // namespace

std::unique_ptr<Buffer> ImageComputer::compute(const Image& image) {
  if (!files_) files_.emplace(model_root_);
  Stopwatch time;
  bool has_shown = false;
  const auto show = [&](std::string_view activity, double share_done) {
    if (!status_ || time.seconds() < kQuietImageSeconds || share_done <= 0) return;
    has_shown = true;
    status_(fmt::format("{}: {:.0f}%, {} left", activity, 100 * share_done,
                        format_duration(time.seconds() * (1 - share_done) / share_done)));
  };
  try {
    files_->verify([&](uint64_t done_bytes, uint64_t total_bytes) {
      show("checking the vision tower", ratio(done_bytes, total_bytes));
    });
  } catch (const Error&) {
    files_.reset();  // The remedy replaces the file.
    throw;
  }

  time = {};
  const VisionConfig& config = files_->config();
  const std::vector<uint8_t> pixels = prepare_pixels(config, decode_picture(image.file));
  std::unique_ptr<Buffer> rows = backend_.allocate(image.positions * config.tower.output_width * sizeof(float));
  const std::string activity = fmt::format("an image of {} x {}", image.width, image.height);
  const TowerWork work{prepared_size(config, image.width, image.height).grid, pixels,
                       std::bind_front(&TowerFiles::read, &*files_),
                       [&](double share_done) { show(activity, share_done); }};
  if (work.grid.tokens() != image.positions)
    fail("{} has changed since the image was read; start Millrace again", kPreprocessorConfigName);
  run_tower(config.tower, backend_, work, Rows::dense(rows->address(), image.positions, config.tower.output_width));
  if (has_shown) status_("");
  ++computed_images_;
  return rows;
}

ImageMemory ImageMemory::of(std::span<const PromptImage> images, size_t row_width) {
  ImageMemory memory;
  size_t all_positions = 0;
  size_t most_held = kMostHeldImagePositions;
  for (const auto& [position, image] : images) {
    memory = {std::max(memory.host_bytes, image->host_bytes), std::max(memory.backend_bytes, image->backend_bytes)};
    all_positions += image->positions;
    most_held = std::max(most_held, image->positions);
  }
  memory.backend_bytes += std::min(all_positions, most_held) * row_width * sizeof(float);
  return memory;
}

size_t rows_within_image_memory(PromptView prompt, size_t first_position, size_t rows) {
  size_t held = 0;
  for (const auto& [position, image] : prompt.images_within(first_position, first_position + rows)) {
    if (held > 0 && held + image->positions > kMostHeldImagePositions) return position - first_position;
    held += image->positions;
  }
  return rows;
}

std::vector<GivenRows> ImageRows::rows_for(ImageComputer& computer, PromptView prompt, size_t first_position,
                                           size_t rows) {
  std::vector<GivenRows> given;
  for (const PromptImage& wanted : prompt.images_within(first_position, first_position + rows)) {
    if (given.size() == held_.size()) held_.emplace_back(wanted, computer.compute(*wanted.image));
    const auto& [placed, buffer] = held_[given.size()];
    require(placed.position == wanted.position, "a sequence's images are held in order");
    const size_t count = wanted.image->positions;
    const Rows all = Rows::dense(buffer->address(), count, buffer->size_bytes() / sizeof(float) / count);
    const size_t first = std::max(first_position, wanted.position);
    given.push_back({first - first_position,
                     all.rows(first - wanted.position, std::min(wanted.end(), first_position + rows) - first)});
  }
  return given;
}

void ImageRows::free_before(size_t position) {
  while (!held_.empty() && held_.front().first.end() <= position) held_.pop_front();
}

}  // namespace millrace
