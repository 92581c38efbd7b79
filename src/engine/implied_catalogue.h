#pragma once

#include "storage/checkpoint/catalogue.h"

namespace millrace {

// The trunk that `config` implies, in no file: enough to plan with. A packed one has a typical number of patches.
Catalogue implied_catalogue(const ModelConfig& config, MatrixForm form = MatrixForm::kShipped);

}  // namespace millrace
