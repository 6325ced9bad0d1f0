// One repository in the standard Hugging Face cache:
//
//     models--OWNER--NAME/blobs/HASH               contents
//     models--OWNER--NAME/snapshots/COMMIT/FILE    a relative link to a blob
//     models--OWNER--NAME/refs/main                the commit last seen on the main branch
//     .locks/models--OWNER--NAME/HASH.lock         held with flock() while a blob is written
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "hub/listing.h"

namespace skiff::hub {

class RepositoryCache {
public:
    RepositoryCache(const std::string& root, const std::string& repository);

    // The path of a file in a snapshot; for "" the snapshot's folder.
    std::string path(const std::string& commit, const std::string& name) const;

    // The main branch's snapshot first, then the others from the newest.
    std::vector<std::string> commits() const;
    std::set<std::string> names(const std::string& commit) const;

    // Puts a file into a snapshot. `download` is called with the lock held, unless the blob is there already.
    Status add(const std::string& commit, const std::string& name, const RemoteFile& file, const HubOptions& options,
               const std::function<Status(const std::string& blob)>& download) const;

    Status set_main(const std::string& commit) const;

private:
    std::string main_commit() const;

    std::string folder_;
    std::string locks_;
};

}  // namespace skiff::hub
