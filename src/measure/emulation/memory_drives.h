#pragma once

#include <memory>
#include <vector>

#include "base/host_memory.h"
#include "storage/drives/drive.h"

namespace millrace {

// Drives whose reads are copies out of `content`, at the read's offset whatever its file. They share their threads.
std::vector<std::unique_ptr<Drive>> make_memory_drives(const std::shared_ptr<const HostMemory>& content, size_t count);

}  // namespace millrace
