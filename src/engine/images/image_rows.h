// The rows that stand for a prompt's images, held from the pass that first needs them until the last.
#pragma once

#include <deque>

#include "base/prompt.h"
#include "model/pass.h"
#include "storage/reading/tower_files.h"

namespace millrace {

// Runs the tower on an engine's backend. It opens the tower's files when the first image comes.
class ImageComputer {
 public:
  // `status` is told how far an image has come, and gets an empty line at its end. May be empty.
  ImageComputer(std::filesystem::path model_root, Backend& backend, Notice status)
      : model_root_(std::move(model_root)), backend_(backend), status_(std::move(status)) {}

  std::unique_ptr<Buffer> compute(const Image& image);
  size_t computed_images() const { return computed_images_; }

 private:
  std::filesystem::path model_root_;
  Backend& backend_;
  Notice status_;
  std::optional<TowerFiles> files_;
  size_t computed_images_ = 0;
};

// What the images that a prompt has yet to take in need at any one time.
struct ImageMemory {
  uint64_t host_bytes = 0;
  uint64_t backend_bytes = 0;

  static ImageMemory of(std::span<const PromptImage> images, size_t row_width);
};

// As many of `rows` from `first_position` on as one pass has the memory for images for.
size_t rows_within_image_memory(PromptView prompt, size_t first_position, size_t rows);

// Of one sequence.
class ImageRows {
 public:
  // For a pass over these positions. It computes the images that it does not hold.
  std::vector<GivenRows> rows_for(ImageComputer& computer, PromptView prompt, size_t first_position, size_t rows);
  void free_before(size_t position);
  void free_all() { held_.clear(); }

 private:
  std::deque<std::pair<PromptImage, std::unique_ptr<Buffer>>> held_;
};

}  // namespace millrace
