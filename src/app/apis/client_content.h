// Messages' content as clients of any API send it. One part that is refused would end a conversation for good, so all
// that a model or a tool made becomes text or a note. Only what a user adds and the model cannot take is refused.
#pragma once

#include "engine/text/chat_format.h"
#include "engine/text/json.h"

namespace millrace {

// A string, a part, or a list of parts. The message must have its role.
void read_client_content(const Field& content, ChatMessage& message);
void add_client_part(const Field& part, ChatMessage& message);

// For an item of another provider's: its JSON, without what only that provider can read.
ContentPart note_of(const Field& item);

}  // namespace millrace
