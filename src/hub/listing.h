#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "hub/http.h"

namespace skiff::hub {

struct RemoteFile {
    int64_t size;
    std::string hash;  // SHA-256 of the contents for a file in LFS, otherwise Git's SHA-1 of the blob
    bool in_lfs;
};

// The files of a repository's main branch. Only `commit` has been checked: see check_file().
struct Listing {
    std::string commit;
    std::map<std::string, RemoteFile> files;
};

Result<Listing> list_repository(HttpClient& client, const std::string& repository, bool retry);

// Names and hashes from the server become paths in the cache, so they must not lead out of it.
Status check_file(const std::string& name, const RemoteFile& file);
bool is_commit(std::string_view text);

}  // namespace skiff::hub
