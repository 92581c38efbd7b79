// Checks a JSON Schema against what the grammar library enforces, since that ignores the rest in silence.
#pragma once

#include "base/units.h"
#include "engine/text/json.h"

namespace millrace {

inline constexpr size_t kMaxSchemaBytes = 64 * kKiB;
inline constexpr size_t kMaxSchemaDepth = 32;
inline constexpr size_t kMaxSubschemas = 1000;

enum class Strictness : uint8_t {
  kStrict,   // A keyword that cannot be enforced is an Error that names it.
  kLenient,  // It is left out.
};

// A schema of the plainest forms, all of whose values `schema` allows. Each of its subschemas is `true`, or has just
// one of `$ref`, `anyOf`, `enum` and a single `type`. Every `$ref` leads into the `$defs` at its top. A schema past the
// limits above is an Error either way.
Json enforceable_schema(const Field& schema, Strictness strictness);

// The subschemas that one of such a schema stands for, with no `$ref` or `anyOf`.
std::vector<Json> alternatives_of(const Json& subschema, const Json& root);

// A schema that allows what any of these parts of `root` does, as text.
std::string schema_of_any(std::vector<Json> alternatives, const Json& root);

}  // namespace millrace
