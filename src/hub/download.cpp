#include "hub/download.h"

#include <openssl/evp.h>
#include <sys/statvfs.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <vector>

#include "base/progress.h"
#include "base/strings.h"
#include "hub/descriptor.h"

namespace skiff::hub {
namespace {

// The bytes that have arrived, and their running checksum.
class PartialFile {
public:
    PartialFile(std::string path, RemoteFile expected)
        : path_(std::move(path)), expected_(std::move(expected)), file_(path_) {}

    int64_t size() const { return size_; }

    // Takes up what an earlier run left.
    Status resume() {
        if (file_.get() < 0) return system_error("create");
        if (lseek(file_.get(), 0, SEEK_END) > expected_.size) return restart();
        SKIFF_TRY(start_digest());
        std::vector<char> chunk(1 << 20);
        while (const ssize_t count = pread(file_.get(), chunk.data(), chunk.size(), size_)) {
            if (count < 0) return system_error("read");
            digest({chunk.data(), static_cast<size_t>(count)});
        }
        return {};
    }

    Status restart() {
        if (ftruncate(file_.get(), 0) != 0) return system_error("write");
        return start_digest();
    }

    Status check_room() const {
        struct statvfs disk = {};
        if (fstatvfs(file_.get(), &disk) != 0 || disk.f_blocks == 0) return {};
        const auto free = static_cast<int64_t>(disk.f_bavail * disk.f_frsize);
        if (free >= expected_.size - size_) return {};
        return fail("it needs {} of disk space, but {} is free; HF_HOME sets where models go",
                    format_bytes(expected_.size - size_), format_bytes(free));
    }

    Status append(std::string_view bytes) {
        if (std::ssize(bytes) > expected_.size - size_)
            return fail("the server sent more than the {} bytes that it listed", expected_.size);
        while (!bytes.empty()) {
            const ssize_t written = write(file_.get(), bytes.data(), bytes.size());
            if (written < 0 && errno == EINTR) continue;
            if (written < 0) return system_error("write");
            digest(bytes.substr(0, written));
            bytes.remove_prefix(written);
        }
        return {};
    }

    std::string finish_digest() {
        std::array<unsigned char, EVP_MAX_MD_SIZE> bytes = {};
        unsigned count = 0;
        EVP_DigestFinal_ex(context_.get(), bytes.data(), &count);
        std::string hex;
        for (unsigned i = 0; i < count; i++) hex += fmt::format("{:02x}", bytes[i]);
        return hex;
    }

    Status move_to(const std::string& path) const {
        if (fsync(file_.get()) != 0 || std::rename(path_.c_str(), path.c_str()) != 0) return system_error("write");
        return {};
    }

    void discard() const { unlink(path_.c_str()); }

private:
    Status start_digest() {
        if (!context_ || !EVP_DigestInit_ex(context_.get(), expected_.in_lfs ? EVP_sha256() : EVP_sha1(), nullptr))
            return fail("OpenSSL cannot compute checksums");
        if (!expected_.in_lfs) digest(fmt::format("blob {}{}", expected_.size, '\0'));
        size_ = 0;
        return {};
    }

    void digest(std::string_view bytes) {
        EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
        size_ += std::ssize(bytes);
    }

    Error system_error(const char* verb) const { return fail("cannot {} {}: {}", verb, path_, std::strerror(errno)); }

    std::string path_;
    RemoteFile expected_;
    Descriptor file_;
    std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_ = {EVP_MD_CTX_new(), EVP_MD_CTX_free};
    int64_t size_ = 0;
};

// A server may ignore the range and send the whole file.
Status align_with_answer(const Response& response, PartialFile& partial) {
    if (response.status != 206) return partial.restart();
    const std::string range = response.header("content-range");
    if (range.starts_with(fmt::format("bytes {}-", partial.size()))) return {};
    return fail("the server sent the range \"{}\" when asked to start at {}", printable(range), partial.size());
}

Status receive(HttpClient& client, const std::string& url, int64_t size, PartialFile& partial,
               const std::string& label) {
    std::optional<Progress> progress;
    if (!label.empty()) progress.emplace(label, size).update(partial.size());
    int64_t furthest = partial.size();
    for (int failures = 0; partial.size() < size;) {
        bool started = false;
        Response response =
            client.get(url, partial.size(), [&](const Response& answer, std::string_view piece) -> Status {
                if (!std::exchange(started, true)) SKIFF_TRY(align_with_answer(answer, partial));
                SKIFF_TRY(partial.append(piece));
                if (progress) progress->update(partial.size());
                return {};
            });
        if (partial.size() == size) break;
        if (!response.failure) {
            response.failure = fail("the server stopped after {} of {} bytes", partial.size(), size);
            response.transient = true;
        }
        // A poor connection may be cut any number of times, so long as each attempt gets further.
        failures = partial.size() > furthest ? 1 : failures + 1;
        furthest = std::max(furthest, partial.size());
        if (progress) progress->end_line();
        if (!client.wait_to_retry(response, failures)) return *response.failure;
    }
    return {};
}

}  // namespace

Status download(HttpClient& client, const std::string& url, const RemoteFile& file, const std::string& path,
                const std::string& label) {
    PartialFile partial(path + ".incomplete", file);
    SKIFF_TRY(partial.resume());
    SKIFF_TRY(partial.check_room());
    const bool resumed = partial.size() > 0;
    SKIFF_TRY(receive(client, url, file.size, partial, label));
    std::string hash = partial.finish_digest();
    // What an earlier run left may be the damaged part.
    if (hash != file.hash && resumed) {
        SKIFF_TRY(partial.restart());
        SKIFF_TRY(receive(client, url, file.size, partial, label));
        hash = partial.finish_digest();
    }
    if (hash == file.hash) return partial.move_to(path);
    partial.discard();
    return fail("it arrived damaged: its checksum is {}, not {}", hash, file.hash);
}

}  // namespace skiff::hub
