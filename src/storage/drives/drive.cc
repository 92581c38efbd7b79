#include "storage/drives/drive.h"

namespace millrace {

#ifndef __linux__
std::unique_ptr<Drive> make_uring_drive() { return nullptr; }
#endif

std::unique_ptr<Drive> make_drive(bool bypasses_cache) {
  // Cached reads are copies, which a pool makes in parallel; it also drops the pages afterwards.
  std::unique_ptr<Drive> drive = bypasses_cache ? make_uring_drive() : nullptr;
  return drive ? std::move(drive) : make_pread_drive();
}

}  // namespace millrace
