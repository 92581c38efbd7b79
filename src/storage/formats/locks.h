#pragma once

#include <filesystem>

#include "base/file.h"

// The locks of a model folder. The system releases them when a process ends, however it ends.
namespace millrace {

inline constexpr std::string_view kLockName = "millrace.lock";
inline constexpr std::string_view kSetupLockName = "millrace.setup-lock";

// Held from before a model's manifest is read until its last weight is. It needs no right to write.
class ReaderLock {
 public:
  explicit ReaderLock(const std::filesystem::path& root);
  ReaderLock(const ReaderLock&) = delete;
  ReaderLock& operator=(const ReaderLock&) = delete;
  ~ReaderLock();

 private:
  int descriptor_;
};

// Whether any process has the model open. If none has, whoever opens it from now on sees the present manifest.
bool has_readers(const std::filesystem::path& root);

// Fails if the folder is read-only. If it holds links to another model folder, keeps locks and writes from reaching
// that. It notes the folder among the known roots.
void prepare_for_writing(const std::filesystem::path& root);

// For the one command that may change a folder's table or placement. Fails if another has it, or if the folder is
// read-only.
File lock_for_writing(const std::filesystem::path& root);

}  // namespace millrace
