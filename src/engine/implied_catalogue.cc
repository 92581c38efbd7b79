#include "engine/implied_catalogue.h"

#include "compute/packed_bf16.h"
#include "model/trunk_layout.h"
#include "storage/formats/pack_file.h"

namespace millrace {
namespace {

// More than trained weights have shown, so that a plan errs on the safe side.
constexpr uint64_t kWeightsPerPatch = 1000;

}  // namespace

Catalogue implied_catalogue(const ModelConfig& config, MatrixForm form) {
  Catalogue catalogue;
  const auto add = [&](const std::vector<TensorSpec>& tensors) {
    for (const TensorSpec& spec : tensors) {
      TrunkTensor& tensor = catalogue.trunk[spec.name] = {spec.type, spec.shape, {0, 0, spec.size_bytes()}};
      if (!may_take_form(spec, form)) continue;
      if (form == MatrixForm::kPacked && spec.shape[1] % kPackedGroupColumns != 0) continue;
      tensor.form = form;
      const Matrix shape = stored_matrix(catalogue, spec.name).shape;
      const uint64_t patches = form == MatrixForm::kPacked ? shape.rows * shape.columns / kWeightsPerPatch : 0;
      tensor.range.size_bytes = shape.patches_offset() + patches * sizeof(PackedPatch);
    }
  };
  add(outer_tensors(config));
  for (size_t layer = 0; layer < config.layers(); ++layer) add(layer_tensors(config, layer));
  return catalogue;
}

}  // namespace millrace
