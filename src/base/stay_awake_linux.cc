#include "base/stay_awake.h"

namespace millrace {

// Linux never goes to sleep by itself, and each desktop has its own way to be asked not to.
WakeLock stay_awake() { return nullptr; }

}  // namespace millrace
