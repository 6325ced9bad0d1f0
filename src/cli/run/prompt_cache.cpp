#include "cli/run/prompt_cache.h"

#include <sys/stat.h>

#include <cerrno>

#include "base/files.h"
#include "base/log.h"
#include "cli/console.h"

namespace skiff::cli {

void PromptCache::declare(Flags& flags) {
    flags.value("--prompt-cache", "FILE", "Start from the state in this file, and save the prompt's state there",
                [this](const std::string& path) {
                    path_ = path;
                    return Status();
                });
    flags.toggle("--prompt-cache-all", "Save the answer's state too", with_answer_);
    flags.toggle("--prompt-cache-ro", "Leave the file as it is", read_only_);
}

Status PromptCache::check() const {
    if (path_.empty() && (with_answer_ || read_only_))
        return fail("{} needs --prompt-cache FILE", read_only_ ? "--prompt-cache-ro" : "--prompt-cache-all");
    if (!path_.empty() && !read_only_) SKIFF_TRY(AtomicFile::create(path_));
    return {};
}

Status PromptCache::restore(Engine& engine) const {
    if (path_.empty()) return {};
    struct stat file = {};
    if (stat(path_.c_str(), &file) == 0 ? S_ISREG(file.st_mode) && file.st_size == 0 : errno == ENOENT) {
        if (read_only_) log_message(LogLevel::warning, "{} holds no state, and --prompt-cache-ro saves none", path_);
        return {};
    }
    SKIFF_ASSIGN(const int64_t length, engine.restore_state(path_));
    log_message(LogLevel::info, "restored {} tokens from {}", length, path_);
    return {};
}

void PromptCache::note(const std::vector<Token>& prompt, const std::vector<Token>& answer) {
    tokens_ = prompt;
    if (with_answer_) tokens_.insert(tokens_.end(), answer.begin(), answer.end());
}

Status PromptCache::save(Engine& engine) const {
    if (path_.empty() || read_only_ || tokens_.empty()) return {};
    const DeferSignals deferred;
    SKIFF_ASSIGN(const int64_t length, engine.save_state(tokens_, path_));
    if (length == 0)
        log_message(LogLevel::warning, "{} was not written: no state within the prompt was kept", path_);
    else
        log_message(LogLevel::info, "saved {} tokens to {}", length, path_);
    return {};
}

}  // namespace skiff::cli
