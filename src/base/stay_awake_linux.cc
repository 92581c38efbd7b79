#include "base/stay_awake.h"

namespace millrace {

// The kernel never sleeps by itself, and each desktop has its own way to be asked not to.
WakeLock stay_awake() { return nullptr; }

}  // namespace millrace
