#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <span>

#include "compute/backend.h"
#include "storage/reading/stored_model.h"

namespace millrace {

// SHA-256, since clients choose what is hashed, and a collision would give one of them another's state.
using BlobKey = std::array<uint8_t, 32>;

BlobKey extend_key(const BlobKey& key, std::span<const std::byte> bytes);

// Which model it is, by its sizes. Stored work holds this text. It stays the same when the model is moved, placed or
// packed.
std::string identify_model(const ModelConfig& config, MatrixForm trunk_matrices);

// The weights count too, by their recorded checksums, or else by their files' sizes and times.
BlobKey identify_weights(const StoredModel& model);

// It changes with the sources of the arithmetic, and with those of the messages between hosts.
std::string_view digest_of_sources();

// All that a sequence's state depends on besides its tokens. `drafter_folder` is that of a drafter whose cache is part
// of the state.
BlobKey identify_arithmetic(const StoredModel& model, const std::optional<std::filesystem::path>& drafter_folder);

}  // namespace millrace
