#pragma once

#include "engine/drafts/drafter.h"
#include "engine/grammar/reply_guide.h"

namespace millrace {

// Keeps the query's drafts within the format, and adds the tokens that it leaves no choice about. `cursor` is at the
// end of the query's history, and must outlive the query.
void guide_drafts(DraftQuery& query, const ReplyCursor& cursor);

}  // namespace millrace
