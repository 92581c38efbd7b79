#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>

namespace millrace {

// Throws nlohmann's type_error for any other value. Its get() would cast a fraction, a negative or 1e99 instead.
inline uint64_t whole_number_in(const nlohmann::json& value) { return value.get_ref<const uint64_t&>(); }

}  // namespace millrace
