#include <IOKit/pwr_mgt/IOPMLib.h>

#include "base/stay_awake.h"

namespace millrace {

WakeLock stay_awake() {
  IOPMAssertionID assertion = 0;
  if (::IOPMAssertionCreateWithName(kIOPMAssertPreventUserIdleSystemSleep, kIOPMAssertionLevelOn,
                                    CFSTR("Millrace is working"), &assertion) != kIOReturnSuccess) {
    return nullptr;
  }
  return {new IOPMAssertionID(assertion), [](const IOPMAssertionID* held) {
            ::IOPMAssertionRelease(*held);
            delete held;
          }};
}

}  // namespace millrace
