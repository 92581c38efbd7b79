// What a checkpoint's two config files say about images.
#pragma once

#include <array>

#include "storage/checkpoint/config.h"

namespace millrace {

inline constexpr std::string_view kPreprocessorConfigName = "preprocessor_config.json";
inline constexpr size_t kColours = 3;
// A token stands for a square of this many patches on each side.
inline constexpr size_t kMergedSide = 2;
inline constexpr size_t kPatchesPerToken = kMergedSide * kMergedSide;

struct TowerConfig {
  size_t patch_pixels = 0;  // On each side.
  size_t width = 0;
  size_t inner_width = 0;
  size_t blocks = 0;
  size_t heads = 0;
  size_t attention_width = 0;  // Of all heads.
  size_t table_rows = 0;       // Of the positions' embeddings.
  size_t table_columns = 0;
  size_t output_width = 0;
  float projector_epsilon = 0;
  std::array<double, kColours> means{};
  std::array<double, kColours> deviations{};

  size_t head_width() const { return attention_width / heads; }
  size_t patch_width() const { return kColours * patch_pixels * patch_pixels; }
  size_t merged_width() const { return kPatchesPerToken * width; }
  bool operator==(const TowerConfig&) const = default;
};

// What shows through a transparent picture.
struct Chessboard {
  size_t square_pixels = 0;
  std::array<uint8_t, 2> levels{};  // The top left square's first.

  bool operator==(const Chessboard&) const = default;
};

struct VisionConfig {
  TowerConfig tower;
  size_t most_patches = 0;
  size_t most_side_patches = 0;
  Chessboard chessboard;
  TokenId pad_token = 0;  // It stands at each of an image's positions.

  bool operator==(const VisionConfig&) const = default;
};

// Whether config.json describes a tower. It checks nothing more, so text runs whatever that description is.
bool has_vision_config(const std::filesystem::path& model_root);

// Whatever Millrace cannot compute exactly is refused by the name of its key.
VisionConfig read_vision_config(const std::filesystem::path& model_root);

// The tower of both released models, for a language model with these sizes and the released order of special tokens.
VisionConfig released_vision_config(const ModelConfig& language_model);

}  // namespace millrace
