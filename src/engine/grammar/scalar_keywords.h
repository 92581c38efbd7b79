// The keywords of strings and numbers, in the forms that the grammar library gets right.
#pragma once

#include <functional>

#include "engine/text/json.h"

namespace millrace {

// Is told of a keyword that is left out, and in which circumstance. It may throw.
using OnUnenforced = std::function<void(std::string_view keyword, std::string_view circumstance)>;

// These add the keywords of `schema` to `checked`, which has its type. Patterns take from `spare_repeated_characters`.
void add_string_keywords(const Field& schema, Json& checked, size_t& spare_repeated_characters,
                         const OnUnenforced& on_unenforced);
void add_number_keywords(const Field& schema, Json& checked, const OnUnenforced& on_unenforced);
void add_counts(const Field& schema, const char* least, const char* most, Json& checked);

// Whether the library would write this value of an `enum` as it is.
bool is_written_exactly(const Json& value);

}  // namespace millrace
