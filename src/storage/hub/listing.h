#pragma once

#include <string>
#include <vector>

#include "storage/hub/hub_client.h"

namespace millrace {

// Every file on the pages that start at `first_page`, checked and sorted by path.
std::vector<RemoteFile> list_files(HubClient& client, const Url& first_page, const std::string& subject,
                                   const Cancellation& cancellation);

}  // namespace millrace
