#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

namespace millrace {

// Packs a placed model's expert scales, or undoes that, tells the user how it went, and returns the figures for --json.
// They are null, with nothing said or changed, if the model is not placed. The caller has an InterruptScope, and does
// not hold the folder's lock.
nlohmann::ordered_json pack_scales_and_report(const std::filesystem::path& model_root, bool undo);

}  // namespace millrace
