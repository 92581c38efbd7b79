#include "engine/drafts/dense_layers.h"

#include <algorithm>
#include <cmath>

#include "base/floats.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/safetensors.h"

namespace millrace {
namespace {

constexpr size_t kBandBytes = 8 * kMiB;
constexpr size_t kBf16Bytes = 2;

}  // namespace

TensorReader open_draft_tensors(const std::filesystem::path& folder) {
  const auto stored = std::make_shared<const SafetensorsFile>(open_model_file(folder / "model.safetensors"));
  return [stored](const std::string& name, const std::vector<size_t>& shape, uint64_t offset_bytes,
                  std::span<std::byte> bytes) {
    const StoredTensor& tensor = stored->tensor(name);
    if (tensor.dtype != "BF16" || tensor.shape != shape) {
      fail("{} in {} is {} {}, and its config.json implies BF16 {}; download the drafter again", quote(name),
           quote_path(stored->file().path()), tensor.dtype, format_shape(tensor.shape), format_shape(shape));
    }
    stored->file().read_at(tensor.offset + offset_bytes, bytes);
    // The page cache would hold a second copy that the memory plan does not count.
    if (bytes.size() >= kMiB) stored->file().drop_cached(tensor.offset + offset_bytes, bytes.size());
  };
}

std::vector<float> read_floats(const TensorReader& read, const std::string& name, const std::vector<size_t>& shape,
                               size_t first, size_t count) {
  std::vector<std::byte> stored(count * kBf16Bytes);
  read(name, shape, first * kBf16Bytes, stored);
  std::vector<float> values(count);
  widen_bf16(stored, values.data());
  return values;
}

std::byte* DraftWeights::allocate(size_t size_bytes) {
  return buffers_.emplace_back(backend_.allocate(size_bytes))->address();
}

void DraftWeights::read_bands(const std::string& name, size_t rows, size_t columns, size_t run_rows,
                              const std::function<void(size_t, std::span<const std::byte>)>& take) {
  const size_t row_bytes = columns * kBf16Bytes;
  const size_t band_rows = round_up(divide_up(kBandBytes, row_bytes), run_rows);
  std::vector<std::byte> band;
  for (size_t first = 0; first < rows; first += band_rows) {
    band.resize(std::min(band_rows, rows - first) * row_bytes);
    read_(name, {rows, columns}, first * row_bytes, band);
    take(first, band);
    if (on_loaded_) on_loaded_(band.size());
  }
}

Matrix DraftWeights::matrix(const std::string& name, size_t rows, size_t columns, std::span<const size_t> order) {
  const size_t row_bytes = columns * kBf16Bytes;
  std::byte* values = allocate(rows * row_bytes);
  read_bands(name, rows, columns, std::max<size_t>(order.size(), 1), [&](size_t first, auto band) {
    std::vector<std::byte> arranged(order.empty() ? 0 : band.size());
    for (size_t row = 0; row < arranged.size() / row_bytes; ++row) {
      const size_t stored_row = round_down(row, order.size()) + order[row % order.size()];
      std::copy_n(&band[stored_row * row_bytes], row_bytes, &arranged[row * row_bytes]);
    }
    backend_.upload(order.empty() ? band : arranged, values + first * row_bytes);
  });
  return {WeightFormat::kBf16, rows, columns, values};
}

Matrix DraftWeights::matrix_by_columns(const std::string& name, size_t rows, std::span<const size_t> order) {
  const size_t columns = order.size();
  std::byte* values = allocate(rows * columns * kBf16Bytes);
  read_bands(name, rows, columns, 1, [&](size_t first, auto band) {
    std::vector<std::byte> arranged(band.size());
    for (size_t start = 0; start < band.size(); start += columns * kBf16Bytes) {
      for (size_t column = 0; column < columns; ++column)
        std::copy_n(&band[start + order[column] * kBf16Bytes], kBf16Bytes, &arranged[start + column * kBf16Bytes]);
    }
    backend_.upload(arranged, values + first * columns * kBf16Bytes);
  });
  return {WeightFormat::kBf16, rows, columns, values};
}

std::vector<Matrix> DraftWeights::column_parts(const std::string& name, size_t rows, size_t columns, size_t parts) {
  const size_t row_bytes = columns * kBf16Bytes;
  const size_t part_bytes = round_up(rows * row_bytes, kPageBytes);
  std::byte* values = allocate(parts * part_bytes);
  read_bands(name, rows, parts * columns, 1, [&](size_t first, auto band) {
    std::vector<std::byte> part_band(band.size() / parts);
    for (size_t part = 0; part < parts; ++part) {
      for (size_t row = 0; row < part_band.size() / row_bytes; ++row)
        std::copy_n(&band[(row * parts + part) * row_bytes], row_bytes, &part_band[row * row_bytes]);
      backend_.upload(part_band, values + part * part_bytes + first * row_bytes);
    }
  });
  std::vector<Matrix> matrices;
  matrices.reserve(parts);
  for (size_t part = 0; part < parts; ++part)
    matrices.push_back({WeightFormat::kBf16, rows, columns, values + part * part_bytes});
  return matrices;
}

const float* DraftWeights::vector(const std::string& name, size_t width) {
  return keep(read_floats(read_, name, {width}, 0, width));
}

const std::byte* DraftWeights::keep(std::span<const std::byte> bytes) {
  std::byte* address = allocate(bytes.size());
  backend_.upload(bytes, address);
  return address;
}

const float* DraftWeights::keep(const std::vector<float>& values) {
  return reinterpret_cast<const float*>(keep(std::as_bytes(std::span(values))));
}

namespace {

// Under caps this high, K3's activation is SiLU to the last bit or two.
constexpr GluCaps kNoCaps{0x1p30F, 0x1p30F};
constexpr size_t kMaxWorkspaceTakes = 32;

}  // namespace

SiluBranch SiluBranch::load(DraftWeights& weights, const std::string& layer, size_t hidden_width, size_t inner_width) {
  return {weights.vector(layer + "post_attention_layernorm.weight", hidden_width),
          weights.matrix(layer + "mlp.gate_proj.weight", inner_width, hidden_width),
          weights.matrix(layer + "mlp.up_proj.weight", inner_width, hidden_width),
          weights.matrix(layer + "mlp.down_proj.weight", hidden_width, inner_width)};
}

void SiluBranch::add_to(Backend& backend, Rows residual, float epsilon, Workspace workspace) const {
  const Rows input = workspace.take(residual.count, residual.width);
  backend.rms_norm(residual, norm, epsilon, input);
  const Rows gated = project(backend, gate, input, workspace);
  backend.activate_glu(gated, project(backend, up, input, workspace), kNoCaps);
  backend.add(project(backend, down, gated, workspace), residual);
}

std::vector<size_t> paired_order(size_t head_width) {
  std::vector<size_t> order(head_width);
  for (size_t index = 0; index < head_width; ++index) order[index] = index / 2 + index % 2 * (head_width / 2);
  return order;
}

RotatedHeads RotatedHeads::load(DraftWeights& weights, const std::string& name, size_t heads, size_t head_width,
                                size_t hidden_width, std::span<const size_t> order) {
  const std::vector<float> stored = read_floats(weights.reader(), name + "_norm.weight", {head_width}, 0, head_width);
  std::vector<float> paired;
  for (const size_t index : paired_order(head_width)) paired.push_back(stored[index]);
  return {weights.matrix(name + "_proj.weight", heads * head_width, hidden_width, order), weights.keep(paired)};
}

Rows RotatedHeads::apply(Backend& backend, Rows input, Rows turns, float epsilon, Workspace& workspace) const {
  const Rows heads = project(backend, projection, input, workspace);
  const Rows each_head = Rows::dense(heads.data, heads.count * heads.width / turns.width, turns.width);
  backend.rms_norm(each_head, norm, epsilon, each_head);
  backend.rotate(turns, heads, turns.width);
  return heads;
}

std::vector<double> plain_frequencies(double theta, size_t head_width) {
  std::vector<double> frequencies(head_width / 2);
  for (size_t pair = 0; pair < frequencies.size(); ++pair)
    frequencies[pair] = std::pow(theta, -ratio(2 * pair, head_width));
  return frequencies;
}

Rows upload_turns(Backend& backend, std::span<const double> frequencies, size_t first_position, size_t positions,
                  Workspace& workspace) {
  std::vector<float> turns;
  turns.reserve(2 * positions * frequencies.size());
  for (size_t position = first_position; position < first_position + positions; ++position) {
    for (const double frequency : frequencies) {
      turns.push_back(static_cast<float>(std::cos(static_cast<double>(position) * frequency)));
      turns.push_back(static_cast<float>(std::sin(static_cast<double>(position) * frequency)));
    }
  }
  const Rows rows = workspace.take(positions, 2 * frequencies.size());
  backend.upload(std::as_bytes(std::span(turns)), rows.data);
  return rows;
}

uint64_t draft_workspace_bytes(size_t rows, size_t floats_per_row) {
  return (rows * floats_per_row + kMaxWorkspaceTakes * Workspace::kAlignmentFloats) * sizeof(float);
}

std::vector<float> download_row(Backend& backend, Rows rows, size_t row) {
  std::vector<float> values(rows.width);
  backend.download(rows.row(row), std::as_writable_bytes(std::span(values)));
  return values;
}

void check_draft_logits(std::span<const float> logits) {
  if (!all_finite(logits))
    fail("one of its logits is NaN or infinite, so its weights are damaged; run millrace doctor --repair");
}

}  // namespace millrace
