#pragma once

#include <cstdint>

// Stands in for the little of IOKit and CoreFoundation that Millrace uses.

using CFStringRef = const struct OpaqueString*;
#define CFSTR(text) reinterpret_cast<CFStringRef>(text)
#define kIOPMAssertPreventUserIdleSystemSleep CFSTR("PreventUserIdleSystemSleep")

using IOReturn = int;
using IOPMAssertionID = uint32_t;
using IOPMAssertionLevel = uint32_t;
constexpr IOReturn kIOReturnSuccess = 0;
constexpr IOPMAssertionLevel kIOPMAssertionLevelOn = 255;

IOReturn IOPMAssertionCreateWithName(CFStringRef type, IOPMAssertionLevel level, CFStringRef name,
                                     IOPMAssertionID* assertion);
IOReturn IOPMAssertionRelease(IOPMAssertionID assertion);
