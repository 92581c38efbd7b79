#include "engine/drafts/dense_layers.h"

#include <algorithm>
#include <cmath>

#include "base/floats.h"

namespace millrace {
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

Rows upload_turns(Backend& backend, std::span<const double> frequencies, size_t first_position, size_t positions,
                  Workspace& workspace) {
  std::vector<float> members;
  members.reserve(2 * positions * frequencies.size());
  for (size_t position = first_position; position < first_position + positions; ++position) {
    for (const double frequency : frequencies) {
      members.push_back(static_cast<float>(std::cos(static_cast<double>(position) * frequency)));
      members.push_back(static_cast<float>(std::sin(static_cast<double>(position) * frequency)));
    }
  }
  const Rows rows = workspace.take(positions, 2 * frequencies.size());
  backend.upload(std::as_bytes(std::span(members)), rows.data);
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
