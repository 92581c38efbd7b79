#include "storage/formats/locks.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <tuple>

#include "base/disk_access.h"
#include "base/error.h"
#include "base/file.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/known_roots.h"

namespace millrace {
namespace {

int open_folder(const std::filesystem::path& root) { return ::open(root.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); }

}  // namespace

ReaderLock::ReaderLock(const std::filesystem::path& root) : descriptor_(open_folder(root)) {
  // has_readers() keeps the lock for an instant. Any other program that locks the folder must not stop a run.
  constexpr double kPatienceSeconds = 1;
  std::ignore = try_lock(descriptor_, LockKind::kShared, kPatienceSeconds);
}

ReaderLock::~ReaderLock() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

bool has_readers(const std::filesystem::path& root) {
  const int descriptor = open_folder(root);
  if (descriptor < 0) return false;
  const bool refused = try_lock(descriptor, LockKind::kExclusive).is_refused;
  ::close(descriptor);
  return refused;
}

void prepare_for_writing(const std::filesystem::path& root) {
  namespace fs = std::filesystem;
  if (::access(root.c_str(), W_OK) != 0) {
    fail(
        "cannot write in {}: {}; link its files into a new folder, and give that as --model-root: mkdir NEW && ln -s "
        "{}/* NEW/",
        quote_path(root), describe_errno(errno), shell_word(real_path(root).native()));
  }
  if (!is_drafter_folder(root)) note_root(root);
  for (const std::string& name : list_folder(root)) {
    const fs::path path = root / name;
    if (!name.starts_with("millrace.") || !fs::is_symlink(path)) continue;
    const fs::path target = real_path(path);
    if (name.ends_with("lock")) {
      system_disk().remove(path);
    } else if (fs::is_directory(target) && !is_absent(metadata_folder(target.parent_path()) / "config.json")) {
      // A folder of links shares its files with another model. We only ever replace or remove files, so a link to each
      // one keeps our changes from reaching the other model.
      system_disk().remove(path);
      system_disk().create_folder(path);
      std::error_code ignored;
      for (const std::string& entry : list_folder(target)) fs::create_symlink(target / entry, path / entry, ignored);
    }
  }
}

File lock_for_writing(const std::filesystem::path& root) {
  prepare_for_writing(root);
  File file = File::open_for_update(root / kLockName);
  // On a file system without locks, nobody is kept out.
  if (try_lock(file.descriptor(), LockKind::kExclusive).is_refused) {
    fail("another millrace place, pack, index or setup is at work in {}; wait until it ends", quote_path(root));
  }
  return file;
}

}  // namespace millrace
