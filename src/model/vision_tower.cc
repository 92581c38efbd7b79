#include "model/vision_tower.h"

#include <cmath>

#include "base/floats.h"
#include "compute/executor/trunk_layout.h"
#include "model/pass.h"

namespace millrace {
namespace {

// Moonshot's code names none, and this is PyTorch's default.
constexpr float kTowerEpsilon = 0x1p-23F;
constexpr size_t kMostTowerTakes = 12;

bool is_widened(const TensorSpec& tensor) { return tensor.role != TensorRole::kMatrix; }

size_t loaded_bytes(const TensorSpec& tensor) {
  return round_up(tensor.size_bytes() * (is_widened(tensor) ? 2 : 1), kWeightAlignmentBytes);
}

size_t largest_group_bytes(const TowerConfig& tower) {
  size_t largest = 0;
  for (const auto& group : {patch_embedding_tensors(tower), tower_block_tensors(tower, 0), projector_tensors(tower)}) {
    size_t size_bytes = 0;
    for (const TensorSpec& tensor : group) size_bytes += loaded_bytes(tensor);
    largest = std::max(largest, size_bytes);
  }
  return largest;
}

size_t activation_floats(const TowerConfig& tower, size_t patches, size_t strip_patches) {
  const size_t strip_floats =
      2 * tower.width + std::max({tower.patch_width(), 2 * tower.attention_width, tower.inner_width});
  return patches * (tower.width + 2 * tower.attention_width + tower.head_width()) +
         std::min(patches, strip_patches) * strip_floats + kMostTowerTakes * Workspace::kAlignmentFloats;
}

// Two neighbouring entries of a table's axis, with half-pixel centres.
struct Neighbours {
  std::array<size_t, 2> entries;
  std::array<float, 2> shares;

  static Neighbours of(size_t index, size_t grid_length, size_t table_length) {
    const double place = std::max(0.0, (static_cast<double>(index) + 0.5) * ratio(table_length, grid_length) - 0.5);
    const auto first = static_cast<size_t>(place);
    const auto rest = static_cast<float>(place - static_cast<double>(first));
    return {{first, std::min(first + 1, table_length - 1)}, {1 - rest, rest}};
  }
};

// Patches are in the order in which tokens merge them, so merging moves nothing. Attention does not care.
class TowerRun {
 public:
  TowerRun(const TowerConfig& tower, Backend& backend, const TowerWork& work)
      : tower_(tower),
        backend_(backend),
        work_(work),
        patches_(work.grid.patches()),
        staging_(largest_group_bytes(tower)),
        weights_(backend.allocate(staging_.size_bytes())),
        activations_(backend.allocate(activation_floats(tower, patches_, work.strip_patches) * sizeof(float))),
        workspace_(activations_->address(), activations_->size_bytes() / sizeof(float)),
        residuals_(workspace_.take(patches_, tower.width)),
        entries_(workspace_.take(patches_, 2 * tower.attention_width)),
        turns_(workspace_.take(patches_, tower.head_width())) {}

  void run(Rows output) {
    embed();
    for (size_t block = 0; block < tower_.blocks; ++block) run_block(block);
    merge_and_project(output);
    backend_.finish();
  }

 private:
  struct Place {
    size_t row;
    size_t column;
  };

  Place place_of(size_t patch) const {
    const size_t token = patch / kPatchesPerToken;
    const size_t token_columns = work_.grid.columns / kMergedSide;
    return {token / token_columns * kMergedSide + patch / kMergedSide % kMergedSide,
            token % token_columns * kMergedSide + patch % kMergedSide};
  }

  // Calls step(first patch, count, workspace).
  template <typename Step>
  void for_each_strip(Step step) const {
    for (size_t first = 0; first < patches_; first += work_.strip_patches)
      step(first, std::min(work_.strip_patches, patches_ - first), workspace_);
  }

  // In the place of the group before. A GPU still works on that while this one is read.
  std::vector<Matrix> load(const std::vector<TensorSpec>& group) {
    std::vector<Matrix> loaded;
    size_t offset = 0;
    for (const TensorSpec& tensor : group) {
      const std::span<std::byte> place = staging_.bytes().subspan(offset, tensor.size_bytes());
      std::vector<std::byte> stored(is_widened(tensor) ? place.size() : 0);
      work_.read_weights(tensor, is_widened(tensor) ? stored : place);
      widen_bf16(stored, reinterpret_cast<float*>(place.data()));
      loaded.push_back({is_widened(tensor) ? WeightFormat::kF32 : WeightFormat::kBf16, tensor.shape[0],
                        place.size() / sizeof(uint16_t) / tensor.shape[0], weights_->address() + offset});
      offset += loaded_bytes(tensor);
    }
    backend_.upload(staging_.bytes().first(offset), weights_->address());
    return loaded;
  }

  static float* floats_of(const Matrix& widened) {
    return reinterpret_cast<float*>(const_cast<std::byte*>(widened.values));
  }

  // A patch is ordered by colour, row and column.
  void upload_patches(size_t first, Rows patches) const {
    const size_t side = tower_.patch_pixels;
    std::vector<float> values;
    values.reserve(patches.count * patches.width);
    for (size_t patch = first; patch < first + patches.count; ++patch) {
      const auto [row, column] = place_of(patch);
      for (size_t index = 0; index < kColours * side; ++index) {
        const size_t colour = index / side;
        const size_t start = (row * side + index % side) * work_.grid.columns * side + column * side;
        for (size_t pixel = start; pixel < start + side; ++pixel) {
          const double level = work_.pixels[pixel * kColours + colour] / 255.0;
          values.push_back(static_cast<float>((level - tower_.means[colour]) / tower_.deviations[colour]));
        }
      }
    }
    backend_.upload(std::as_bytes(std::span(values)), patches.data);
  }

  // Pairs turn by the column and by the row in turn. The angles are rounded to float32, as Moonshot's are.
  void upload_turns(size_t first, size_t count) const {
    std::vector<float> frequencies;
    for (size_t index = 0; index < turns_.width; index += 4)
      frequencies.push_back(1 / static_cast<float>(std::pow(10000.0, ratio(index, turns_.width))));
    std::vector<float> values;
    values.reserve(count * turns_.width);
    for (size_t patch = first; patch < first + count; ++patch) {
      const auto [row, column] = place_of(patch);
      for (size_t pair = 0; pair < turns_.width / 2; ++pair) {
        const double angle = static_cast<float>(pair % 2 == 0 ? column : row) * frequencies[pair / 2];
        values.insert(values.end(), {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))});
      }
    }
    backend_.upload(std::as_bytes(std::span(values)), turns_.row(first));
  }

  std::vector<WeightedRow> position_terms(size_t first, size_t count) const {
    std::vector<WeightedRow> terms;
    for (size_t patch = first; patch < first + count; ++patch) {
      const auto [row, column] = place_of(patch);
      const Neighbours down = Neighbours::of(row, work_.grid.rows, tower_.table_rows);
      const Neighbours across = Neighbours::of(column, work_.grid.columns, tower_.table_columns);
      for (size_t corner = 0; corner < 4; ++corner) {
        terms.push_back(
            {static_cast<uint32_t>(down.entries[corner / 2] * tower_.table_columns + across.entries[corner % 2]),
             down.shares[corner / 2] * across.shares[corner % 2]});
      }
    }
    return terms;
  }

  void embed() {
    const std::vector<Matrix> weights = load(patch_embedding_tensors(tower_));
    const Rows table = Rows::dense(floats_of(weights[1]), tower_.table_rows * tower_.table_columns, tower_.width);
    for_each_strip([&](size_t first, size_t count, Workspace workspace) {
      const Rows patches = workspace.take(count, tower_.patch_width());
      upload_patches(first, patches);
      upload_turns(first, count);
      backend_.sum_rows(table, position_terms(first, count), residuals_.rows(first, count));
      backend_.add(project(backend_, weights[0], patches, workspace), residuals_.rows(first, count));
    });
  }

  Rows normalized(Rows input, const Matrix& norm, Workspace& workspace) const {
    const Rows output = workspace.take(input.count, input.width);
    backend_.rms_norm(input, floats_of(norm), kTowerEpsilon, output);
    return output;
  }

  void run_block(size_t block) {
    const std::vector<Matrix> weights = load(tower_block_tensors(tower_, block));
    const size_t width = tower_.attention_width;
    const Rows keys = entries_.columns(0, width);
    for_each_strip([&](size_t first, size_t count, Workspace workspace) {
      backend_.multiply(weights[1].row_range(width, 2 * width),
                        normalized(residuals_.rows(first, count), weights[0], workspace), entries_.rows(first, count));
      backend_.rotate(turns_.rows(first, count), keys.rows(first, count), turns_.width);
    });
    for_each_strip([&](size_t first, size_t count, Workspace workspace) {
      const Rows residuals = residuals_.rows(first, count);
      Workspace attending = workspace;
      const Rows queries =
          project(backend_, weights[1].row_range(0, width), normalized(residuals, weights[0], attending), attending);
      backend_.rotate(turns_.rows(first, count), queries, turns_.width);
      const Rows heads = attending.take(count, width);
      backend_.attend_plainly({queries, keys, entries_.columns(width, width), tower_.head_width()}, heads);
      backend_.add(project(backend_, weights[2], heads, attending), residuals);

      const Rows inner = project(backend_, weights[4], normalized(residuals, weights[3], workspace), workspace);
      backend_.activate_gelu(inner, arithmetic::tanh_gelu_series());
      backend_.add(project(backend_, weights[5], inner, workspace), residuals);
      if (work_.progress) work_.progress(ratio(block * patches_ + first + count, tower_.blocks * patches_));
    });
  }

  void merge_and_project(Rows output) {
    const std::vector<Matrix> weights = load(projector_tensors(tower_));
    backend_.rms_norm(residuals_, floats_of(weights[0]), kTowerEpsilon, residuals_);
    for_each_strip([&](size_t first, size_t count, Workspace workspace) {
      const Rows merged = Rows::dense(residuals_.row(first), count / kPatchesPerToken, tower_.merged_width());
      const Rows inner = project(backend_, weights[1], merged, workspace);
      backend_.activate_gelu(inner, arithmetic::erf_gelu_series());
      backend_.multiply(weights[2], inner, output.rows(first / kPatchesPerToken, merged.count));
    });
    backend_.rms_norm(output, floats_of(weights[3]), tower_.projector_epsilon, output);
  }

  const TowerConfig& tower_;
  Backend& backend_;
  const TowerWork& work_;
  size_t patches_;
  HostMemory staging_;
  std::unique_ptr<Buffer> weights_;
  std::unique_ptr<Buffer> activations_;
  Workspace workspace_;
  Rows residuals_;
  Rows entries_;  // [keys | values]
  Rows turns_;
};

}  // namespace

void run_tower(const TowerConfig& tower, Backend& backend, const TowerWork& work, Rows output) {
  require(output.count == work.grid.tokens() && work.strip_patches % kPatchesPerToken == 0,
          "the tower makes whole tokens");
  TowerRun(tower, backend, work).run(output);
}

uint64_t tower_backend_bytes(const TowerConfig& tower, PatchGrid grid) {
  return largest_group_bytes(tower) +
         activation_floats(tower, grid.patches(), TowerWork::kUsualStripPatches) * sizeof(float);
}

uint64_t tower_host_bytes(const TowerConfig& tower) {
  return largest_group_bytes(tower) +
         std::max<uint64_t>(patch_embedding_tensors(tower).back().size_bytes(),
                            TowerWork::kUsualStripPatches * tower.patch_width() * sizeof(float));
}

double tower_operations(const TowerConfig& tower, PatchGrid grid) {
  const size_t block_terms =
      tower.width * (4 * tower.attention_width + 2 * tower.inner_width) + 2 * grid.patches() * tower.attention_width;
  const size_t patch_terms =
      tower.width * (tower.patch_width() + tower.merged_width() + tower.output_width) + tower.blocks * block_terms;
  return 2.0 * static_cast<double>(grid.patches()) * static_cast<double>(patch_terms);
}

}  // namespace millrace
