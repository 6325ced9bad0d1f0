#pragma once

#include <string>

#include "hub/listing.h"

namespace skiff::hub {

// Downloads to `path`.incomplete, continuing what is there, and renames it once size and checksum are right.
// `label` heads the progress bar; an empty one shows none.
Status download(HttpClient& client, const std::string& url, const RemoteFile& file, const std::string& path,
                const std::string& label);

}  // namespace skiff::hub
