// Saved states of prefixes that had to leave the cache: in RAM and on disk, each within a budget.
#pragma once

#include <future>
#include <list>
#include <optional>
#include <span>
#include <string>

#include "engine/context.h"
#include "engine/state_file.h"

namespace skiff {

struct SpillOptions {
    int64_t ram_bytes = 0;
    int64_t disk_bytes = 0;
    std::string folder;  // for the files
};

struct SpillCounts {
    int64_t ram_bytes = 0, disk_bytes = 0;
    int64_t spilled_tokens = 0, restored_tokens = 0;  // so far
};

// It is only a cache, so what fails is logged and forgotten. Every call takes the context that it was opened for.
class PrefixStore {
public:
    PrefixStore() = default;  // keeps nothing
    // Takes over the files that earlier runs left for this model and these cache types.
    static Result<PrefixStore> open(Context& context, SpillOptions options);

    const SpillCounts& counts() const { return counts_; }

    // Saves the idle prefixes that these chunks would push out of the cache.
    void make_way(Context& context, std::span<const Chunk> chunks);
    // `cached` is a new sequence with the start of `tokens`. If the store has a page more of them, brings that back,
    // and gives another sequence in its place.
    SequenceId recall(Context& context, std::span<const Token> tokens, SequenceId cached);
    // Writes all idle prefixes to disk, for a later run.
    void save_all(Context& context);
    void erase(std::span<const Token> tokens);

private:
    struct Entry {
        StateHeader header;
        int64_t bytes = 0;
        std::optional<SharedBytes> data;  // if it is in RAM
        std::string path;                 // if it is on disk
        std::future<Status> writing;
    };
    using Entries = std::list<Entry>;

    bool enabled() const { return options_.ram_bytes > 0 || options_.disk_bytes > 0; }
    Status adopt_files();
    int64_t usable_length(const Entry& entry, std::span<const Token> tokens) const;
    bool holds(std::span<const Token> tokens) const;
    void spill(Context& context, const IdlePrefix& prefix);
    Status save(Context& context, SequenceId sequence);
    void restore(Context& context, Entry& entry, std::span<const Token> tokens, int64_t cached);
    void trim(int64_t more_ram, int64_t more_disk);
    void await_write(Entry& entry);
    void drop_data(Entry& entry);
    void drop_file(Entry& entry);
    void drop_if(const std::function<bool(const Entry&)>& unwanted);

    SpillOptions options_;
    bool forgets_ = false;
    std::string file_prefix_;
    Entries entries_;  // least recently used first
    SpillCounts counts_;
};

}  // namespace skiff
