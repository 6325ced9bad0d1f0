#include "hub/cache.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <thread>

#include "base/files.h"
#include "base/log.h"
#include "hub/descriptor.h"

namespace skiff::hub {
namespace {

namespace fs = std::filesystem;

bool has_size(const std::string& path, int64_t size) {
    struct stat info = {};
    return stat(path.c_str(), &info) == 0 && S_ISREG(info.st_mode) && info.st_size == size;
}

Status create_parent(const std::string& path) {
    const fs::path folder = fs::path(path).parent_path();
    std::error_code error;
    fs::create_directories(folder, error);
    if (error) return fail("cannot create {}: {}; HF_HOME sets where models go", folder.string(), error.message());
    return {};
}

// A file system without flock() goes unlocked; the checksum still guards the download.
Status lock(const Descriptor& file, const std::string& name, const HubOptions& options) {
    const auto must_wait = [&] { return flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; };
    if (!must_wait()) return {};
    log_message(LogLevel::warning, "waiting for another process that is downloading {}", name);
    while (must_wait()) {
        if (options.stopped()) return fail("stopped while waiting for another download of {}", name);
        std::this_thread::sleep_for(stop_check_period);
    }
    return {};
}

// Where there are no symbolic links, as on exFAT, the snapshot takes the blob itself.
Status link_blob(const std::string& blob, const std::string& link) {
    std::error_code error;
    fs::remove(link, error);
    fs::create_symlink(fs::path(blob).lexically_relative(fs::path(link).parent_path()), link, error);
    if (error) fs::rename(blob, link, error);
    if (error) return fail("cannot create {}: {}", link, error.message());
    return {};
}

}  // namespace

RepositoryCache::RepositoryCache(const std::string& root, const std::string& repository) {
    std::string name = "models--" + repository;
    if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
    folder_ = fs::path(root) / name;
    locks_ = fs::path(root) / ".locks" / name;
}

std::string RepositoryCache::path(const std::string& commit, const std::string& name) const {
    return folder_ + "/snapshots/" + commit + (name.empty() ? "" : "/" + name);
}

std::string RepositoryCache::main_commit() const {
    const auto text = read_file(folder_ + "/refs/main");
    return text ? text->substr(0, text->find('\n')) : "";
}

std::vector<std::string> RepositoryCache::commits() const {
    const std::string main = main_commit();
    std::multimap<fs::file_time_type, std::string, std::greater<>> newest_first;
    std::error_code error, ignored;
    for (fs::directory_iterator at(folder_ + "/snapshots", error), end; !error && at != end; at.increment(error)) {
        const std::string commit = at->path().filename();
        if (is_commit(commit))
            newest_first.emplace(commit == main ? fs::file_time_type::max() : at->last_write_time(ignored), commit);
    }
    std::vector<std::string> found;
    found.reserve(newest_first.size());
    for (const auto& [time, commit] : newest_first) found.push_back(commit);
    return found;
}

std::set<std::string> RepositoryCache::names(const std::string& commit) const {
    const std::string snapshot = path(commit, "");
    std::set<std::string> found;
    std::error_code error, ignored;
    for (fs::recursive_directory_iterator at(snapshot, error), end; !error && at != end; at.increment(error)) {
        if (at->is_regular_file(ignored)) found.insert(at->path().lexically_relative(snapshot));
    }
    return found;
}

Status RepositoryCache::add(const std::string& commit, const std::string& name, const RemoteFile& file,
                            const HubOptions& options,
                            const std::function<Status(const std::string&)>& download) const {
    SKIFF_TRY(check_file(name, file));
    const std::string link = path(commit, name), blob = folder_ + "/blobs/" + file.hash;
    if (has_size(link, file.size)) return {};

    const std::string lock_path = fmt::format("{}/{}.lock", locks_, file.hash);
    SKIFF_TRY(create_parent(blob));
    SKIFF_TRY(create_parent(lock_path));
    const Descriptor lock_file(lock_path);
    if (lock_file.get() < 0) return fail("cannot create {}: {}", lock_path, std::strerror(errno));
    SKIFF_TRY(lock(lock_file, name, options));

    if (has_size(link, file.size)) return {};
    if (!has_size(blob, file.size)) SKIFF_TRY(download(blob));
    SKIFF_TRY(create_parent(link));
    return link_blob(blob, link);
}

Status RepositoryCache::set_main(const std::string& commit) const {
    if (main_commit() == commit) return {};
    const std::string ref = folder_ + "/refs/main";
    SKIFF_TRY(create_parent(ref));
    return write_file(ref, std::as_bytes(std::span(commit)));
}

}  // namespace skiff::hub
