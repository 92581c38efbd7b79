#include "engine/images/prepare.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace millrace {
namespace {

using Kind = Bitmap::Kind;

// Pixels seen in any orientation.
struct PixelView {
  uint8_t* origin;
  std::array<size_t, 2> lengths;   // Across, and down.
  std::array<ptrdiff_t, 2> steps;  // In bytes.
  size_t channels;

  uint8_t* at(size_t x, size_t y) const {
    return origin + static_cast<ptrdiff_t>(x) * steps[0] + static_cast<ptrdiff_t>(y) * steps[1];
  }

  static PixelView dense(std::vector<uint8_t>& pixels, std::array<size_t, 2> lengths, size_t channels) {
    pixels.resize(lengths[0] * lengths[1] * channels);
    return {pixels.data(),
            lengths,
            {static_cast<ptrdiff_t>(channels), static_cast<ptrdiff_t>(lengths[0] * channels)},
            channels};
  }

  void mirror(size_t axis) {
    origin += static_cast<ptrdiff_t>(lengths[axis] - 1) * steps[axis];
    steps[axis] = -steps[axis];
  }
};

PixelView upright_view(Bitmap& bitmap) {
  PixelView view = PixelView::dense(bitmap.pixels, {bitmap.width, bitmap.height}, bitmap.channels());
  if (bitmap.is_transposed()) {
    std::swap(view.lengths[0], view.lengths[1]);
    std::swap(view.steps[0], view.steps[1]);
  }
  const int turn = (bitmap.orientation - 1) % 4;
  if (turn == 1 || turn == 2) view.mirror(0);
  if (turn >= 2) view.mirror(1);
  return view;
}

constexpr int kWeightBits = 22;

// What one resized sample is made of.
struct Taps {
  size_t first = 0;
  std::vector<int32_t> weights;
};

double bicubic(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

std::vector<Taps> bicubic_taps(size_t from, size_t to) {
  const double scale = ratio(from, to);
  std::vector<Taps> all(to);
  for (size_t index = 0; index < to; ++index) {
    const double centre = (static_cast<double>(index) + 0.5) * scale;
    all[index].first = static_cast<size_t>(std::max(0.0, centre - 2 * scale + 0.5));
    const auto end = static_cast<size_t>(std::min(static_cast<double>(from), centre + 2 * scale + 0.5));
    std::vector<double> weights;
    double total = 0;
    for (size_t sample = all[index].first; sample < end; ++sample)
      total += weights.emplace_back(bicubic((static_cast<double>(sample) - centre + 0.5) * (1 / scale)));
    all[index].weights.reserve(weights.size());
    for (const double weight : weights)
      all[index].weights.push_back(static_cast<int32_t>(std::lround(weight / total * (1 << kWeightBits))));
  }
  return all;
}

// The place is summed up, since a product would now and then pick another sample than Pillow does.
std::vector<Taps> nearest_taps(size_t from, size_t to) {
  const double scale = ratio(from, to);
  std::vector<Taps> all;
  for (double place = scale / 2; all.size() < to;) {
    all.push_back({std::min(static_cast<size_t>(place), from - 1), {1 << kWeightBits}});
    place += scale;
  }
  return all;
}

// Leaves `pixels` as the memory of the view.
void resize_axis(PixelView& view, std::vector<uint8_t>& pixels, size_t axis, size_t length, bool is_nearest) {
  if (view.lengths[axis] == length) return;
  const std::vector<Taps> taps = (is_nearest ? nearest_taps : bicubic_taps)(view.lengths[axis], length);
  std::array lengths = view.lengths;
  lengths[axis] = length;
  std::vector<uint8_t> resized;
  const PixelView target = PixelView::dense(resized, lengths, view.channels);
  for (size_t y = 0; y < lengths[1]; ++y) {
    for (size_t x = 0; x < lengths[0]; ++x) {
      const auto& [first, weights] = taps[axis == 0 ? x : y];
      const uint8_t* start = axis == 0 ? view.at(first, y) : view.at(x, first);
      for (size_t channel = 0; channel < view.channels; ++channel) {
        int32_t sum = 1 << (kWeightBits - 1);
        for (ptrdiff_t tap = 0; tap < std::ssize(weights); ++tap)
          sum += weights[tap] * (start + tap * view.steps[axis])[channel];
        target.at(x, y)[channel] = static_cast<uint8_t>(std::clamp(sum >> kWeightBits, 0, 255));
      }
    }
  }
  pixels = std::move(resized);
  view = target;
}

uint8_t scaled_level(unsigned level, unsigned share) {
  const unsigned product = level * share + 128;
  return static_cast<uint8_t>(((product >> 8) + product) >> 8);
}

// Calls change(level, alpha) for each colour of each pixel.
template <typename Change>
void change_by_alpha(std::vector<uint8_t>& pixels, size_t channels, Change change) {
  for (size_t first = 0; first < pixels.size(); first += channels) {
    const unsigned alpha = pixels[first + channels - 1];
    for (uint8_t& level : std::span(pixels).subspan(first, channels - 1)) level = change(level, alpha);
  }
}

PixelView resized_view(Bitmap& bitmap, const PreparedSize& size) {
  PixelView view = upright_view(bitmap);
  const std::array lengths = {size.width, size.height};
  if (view.lengths == lengths) return view;
  const bool has_alpha = bitmap.kind == Kind::kRgba || bitmap.kind == Kind::kGreyAlpha;
  if (has_alpha) change_by_alpha(bitmap.pixels, view.channels, scaled_level);
  const size_t first_axis = view.lengths[1] > 100 * view.lengths[0] ? 1 : 0;
  for (const size_t axis : {first_axis, 1 - first_axis})
    resize_axis(view, bitmap.pixels, axis, lengths[axis], bitmap.kind == Kind::kPalette);
  if (has_alpha) {
    change_by_alpha(bitmap.pixels, view.channels, [](unsigned level, unsigned alpha) {
      return static_cast<uint8_t>(alpha == 0 ? level : std::min(255U, 255 * level / alpha));
    });
  }
  return view;
}

Bitmap::Rgba colour_of(const Bitmap& bitmap, const uint8_t* pixel) {
  if (bitmap.channels() == 1) return bitmap.colours[*pixel];
  if (bitmap.kind == Kind::kGreyAlpha) return {pixel[0], pixel[0], pixel[0], pixel[1]};
  if (bitmap.kind != Kind::kCmyk)
    return {pixel[0], pixel[1], pixel[2], bitmap.kind == Kind::kRgba ? pixel[3] : uint8_t{255}};
  const auto level_of = [white = 255U - pixel[3]](uint8_t ink) {
    return static_cast<uint8_t>(white - scaled_level(ink, white));
  };
  return {level_of(pixel[0]), level_of(pixel[1]), level_of(pixel[2]), 255};
}

}  // namespace

PreparedSize prepared_size(const VisionConfig& config, size_t width, size_t height) {
  const size_t side = config.tower.patch_pixels;
  const size_t most_length = config.most_side_patches * side;
  const size_t patches = std::max<size_t>(1, width / side) * std::max<size_t>(1, height / side);
  const double scale = std::min(
      {1.0, std::sqrt(ratio(config.most_patches, patches)), ratio(most_length, width), ratio(most_length, height)});
  const auto scaled = [&](size_t length) {
    return std::clamp<size_t>(static_cast<size_t>(static_cast<double>(length) * scale), 1, most_length);
  };
  const auto patches_in = [&](size_t length) -> size_t {
    return round_up(divide_up(scaled(length), side), kMergedSide);
  };
  return {scaled(width), scaled(height), {patches_in(width), patches_in(height)}};
}

std::vector<uint8_t> prepare_pixels(const VisionConfig& config, Bitmap bitmap) {
  const PreparedSize size = prepared_size(config, bitmap.upright_width(), bitmap.upright_height());
  const PixelView view = resized_view(bitmap, size);
  const size_t side = config.tower.patch_pixels;
  std::vector<uint8_t> pixels;
  const PixelView padded = PixelView::dense(pixels, {size.grid.columns * side, size.grid.rows * side}, kColours);
  const auto& [square_pixels, levels] = config.chessboard;
  for (size_t y = 0; y < size.height; ++y) {
    for (size_t x = 0; x < size.width; ++x) {
      const Bitmap::Rgba colour = colour_of(bitmap, view.at(x, y));
      std::copy_n(colour.begin(), kColours, padded.at(x, y));
      if (colour[3] == 255) continue;
      // Each step is rounded to float32, as in NumPy.
      const float alpha = static_cast<float>(colour[3]) / 255;
      const float background = (1 - alpha) * static_cast<float>(levels[(x / square_pixels + y / square_pixels) % 2]);
      for (uint8_t& level : std::span(padded.at(x, y), kColours))
        level = static_cast<uint8_t>(alpha * static_cast<float>(level) + background);
    }
  }
  return pixels;
}

uint64_t preparing_bytes(const VisionConfig& config, const Bitmap& bitmap) {
  constexpr uint64_t kTapBytesPerSample = 4 * sizeof(int32_t) + sizeof(Taps) + 2 * sizeof(double);
  const PreparedSize size = prepared_size(config, bitmap.upright_width(), bitmap.upright_height());
  const bool is_resized = size.width != bitmap.upright_width() || size.height != bitmap.upright_height();
  return std::max<uint64_t>(size.grid.patches() * config.tower.patch_width(), is_resized ? bitmap.size_bytes() : 0) +
         kTapBytesPerSample * std::max(bitmap.width, bitmap.height);
}

}  // namespace millrace
