#pragma once

#include "base/progress.h"
#include "install/removal/footprint.h"

namespace millrace {

// Fails if a command runs the model or changes it. While the result lives, none can begin to change it.
std::vector<File> lock_for_removal(const Footprint& footprint);

// Deletes exactly its files. Whatever stops it, the same goes on with a new footprint. The note that leads to missing
// drives is kept.
void remove_installation(const Footprint& footprint, const ByteProgress& progress);

}  // namespace millrace
