#include "engine/prefix_store.h"

#include <algorithm>
#include <filesystem>

#include "base/crc64.h"
#include "base/host.h"
#include "base/log.h"

namespace skiff {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view state_suffix = ".state";
// A state is saved whole, which does not pay for a shorter ending than this share of it.
constexpr int64_t least_own_share = 32;
constexpr int64_t ram_left_to_others = 512 << 20;
constexpr size_t max_stored_prefixes = 4096;  // each request is compared with all

bool begins_with(std::span<const Token> tokens, std::span<const Token> start) {
    return common_length(tokens, start) == std::ssize(start);
}

uint64_t kind_of(const StateHeader& header) {
    uint64_t sum = header.model;
    for (const SavedPlane& plane : header.planes) sum = crc64(std::as_bytes(std::span(plane.format)), sum);
    return sum;
}

Status write_state(const std::string& path, const StateFile& state) {
    SKIFF_ASSIGN(StateWriter writer, StateWriter::create(path, state.header, std::ssize(state.data.bytes)));
    SKIFF_TRY(writer.write(state.data.bytes));
    return writer.finish();
}

}  // namespace

Result<PrefixStore> PrefixStore::open(Context& context, SpillOptions options) {
    PrefixStore store;
    store.options_ = std::move(options);
    store.forgets_ = context.cache().forgets();
    if (store.options_.disk_bytes == 0) return store;

    const SequenceId empty = context.create_sequence();
    const Result<StateHeader> header = context.describe_state(empty);
    context.free(empty);
    SKIFF_TRY(header);
    store.file_prefix_ = fmt::format("{:016x}-", kind_of(*header));
    SKIFF_TRY(store.adopt_files());
    return store;
}

Status PrefixStore::adopt_files() {
    std::error_code error, ignored;
    // The files hold what users have written.
    if (fs::create_directories(options_.folder, error)) fs::permissions(options_.folder, fs::perms::owner_all, error);
    std::vector<std::pair<fs::file_time_type, fs::path>> files;
    for (fs::directory_iterator file(options_.folder, error); !error && file != fs::end(file); file.increment(error)) {
        if (file->path().filename().string().starts_with(file_prefix_))
            files.emplace_back(file->last_write_time(ignored), file->path());
    }
    if (error) return fail("cannot use the folder {}: {}", options_.folder, error.message());
    SKIFF_TRY(AtomicFile::create(fs::path(options_.folder) / file_prefix_));

    std::ranges::sort(files);
    for (const auto& [time, path] : files) {
        Result<StateFile> file = StateFile::open(path, StateFile::Checksum::skip);
        if (!file || path.extension() != state_suffix) {
            fs::remove(path, ignored);  // such as the part that a killed run was writing
            continue;
        }
        const int64_t bytes = stored_size(file->header, std::ssize(file->data.bytes));
        entries_.push_back({.header = std::move(file->header), .bytes = bytes, .path = path});
        counts_.disk_bytes += bytes;
    }
    trim(0, 0);
    return {};
}

int64_t PrefixStore::usable_length(const Entry& entry, std::span<const Token> tokens) const {
    const int64_t common = common_length(entry.header.tokens, tokens);
    if (!forgets_) return common;
    int64_t length = 0;
    for (const int64_t point : entry.header.points)
        if (point <= common) length = point;
    return length;
}

bool PrefixStore::holds(std::span<const Token> tokens) const {
    return std::ranges::any_of(entries_,
                               [&](const Entry& entry) { return usable_length(entry, tokens) == std::ssize(tokens); });
}

void PrefixStore::make_way(Context& context, std::span<const Chunk> chunks) {
    if (!enabled()) return;
    while (const std::optional<IdlePrefix> prefix = context.next_to_be_evicted(chunks)) spill(context, *prefix);
}

void PrefixStore::save_all(Context& context) {
    if (options_.disk_bytes == 0) return;
    while (const std::optional<IdlePrefix> prefix = context.next_idle_prefix()) spill(context, *prefix);
    for (Entry& entry : entries_) await_write(entry);
}

void PrefixStore::spill(Context& context, const IdlePrefix& prefix) {
    if (prefix.own_tokens < std::max(page_tokens, std::ssize(prefix.tokens) / least_own_share)) return;
    if (holds(prefix.tokens)) return;
    const SequenceId sequence = context.reuse_prefix(prefix.tokens);
    const int64_t before = counts_.spilled_tokens;
    if (const Status status = save(context, sequence); !status)
        log_message(LogLevel::warning, "a prefix could not be kept: {}", status.error().message);
    // Reuse has made it the newest prefix. If it stayed, others would be evicted in its place.
    if (counts_.spilled_tokens > before)
        context.free(sequence);
    else
        context.retire(sequence);
}

Status PrefixStore::save(Context& context, SequenceId sequence) {
    if (context.length(sequence) < page_tokens || holds(context.cache().tokens(sequence))) return {};
    Entry entry;
    SKIFF_ASSIGN(entry.header, context.describe_state(sequence));
    const std::vector<Token>& tokens = entry.header.tokens;
    entry.bytes = stored_size(entry.header, context.state_bytes(entry.header));
    const bool to_disk = entry.bytes <= options_.disk_bytes;
    const int64_t ram_budget =
        std::min(options_.ram_bytes, counts_.ram_bytes + available_memory() - ram_left_to_others);
    const bool to_ram = entry.bytes <= ram_budget;
    if (!to_ram && !to_disk) return {};

    drop_if([&](const Entry& other) {
        return begins_with(tokens, other.header.tokens) ||
               (entries_.size() >= max_stored_prefixes && &other == &entries_.front());
    });
    trim(to_ram ? entry.bytes + (options_.ram_bytes - ram_budget) : 0, to_disk ? entry.bytes : 0);
    if (to_disk) {
        const uint64_t name = crc64(std::as_bytes(std::span(tokens)));
        entry.path = fmt::format("{}/{}{:016x}{}", options_.folder, file_prefix_, name, state_suffix);
    }
    if (to_ram) {
        SKIFF_ASSIGN(StateFile state, context.copy_state(sequence));
        entry.data = state.data;
        if (to_disk)
            entry.writing = std::async(
                std::launch::async, [path = entry.path, state = std::move(state)] { return write_state(path, state); });
    } else {
        SKIFF_TRY(context.save_state(sequence, entry.path));
    }
    counts_.ram_bytes += to_ram ? entry.bytes : 0;
    counts_.disk_bytes += to_disk ? entry.bytes : 0;
    counts_.spilled_tokens += std::ssize(tokens);
    entries_.push_back(std::move(entry));
    return {};
}

SequenceId PrefixStore::recall(Context& context, std::span<const Token> tokens, SequenceId cached) {
    const int64_t cached_length = context.length(cached);
    auto best = entries_.end();
    int64_t length = cached_length + page_tokens - 1;
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
        const int64_t usable = usable_length(*entry, tokens);
        if (usable <= length) continue;
        best = entry;
        length = usable;
    }
    if (best == entries_.end()) return cached;

    entries_.splice(entries_.end(), entries_, best);
    context.retire(cached);  // first, since a state may need every page of the cache
    restore(context, *best, tokens.first(length), cached_length);
    return context.reuse_prefix(tokens);
}

// Leaves `tokens` in the cache as an idle prefix.
void PrefixStore::restore(Context& context, Entry& entry, std::span<const Token> tokens, int64_t cached) {
    std::error_code ignored;
    if (!entry.path.empty()) fs::last_write_time(entry.path, fs::file_time_type::clock::now(), ignored);
    const Result<StateFile> state = entry.data ? StateFile{entry.header, *entry.data} : StateFile::open(entry.path);
    if (!state) {
        log_message(LogLevel::warning, "a kept prefix is lost: {}", state.error().message);
        return drop_if([&](const Entry& other) { return &other == &entry; });
    }

    const SequenceId start = context.reuse_prefix(tokens.first(forgets_ ? 0 : cached));
    const Chunk rest = {start, tokens.subspan(context.length(start))};
    make_way(context, {&rest, 1});
    context.retire(start);
    const Result<SequenceId> restored = context.restore_state(*state, std::ssize(tokens));
    if (!restored) return log_message(LogLevel::debug, "a kept prefix is computed again: {}", restored.error().message);
    context.retire(*restored);
    counts_.restored_tokens += std::ssize(tokens) - cached;
}

void PrefixStore::erase(std::span<const Token> tokens) {
    drop_if([&](const Entry& entry) { return begins_with(tokens, entry.header.tokens); });
}

// Makes room for this much more.
void PrefixStore::trim(int64_t more_ram, int64_t more_disk) {
    for (Entry& entry : entries_) {
        if (counts_.ram_bytes > options_.ram_bytes - more_ram) drop_data(entry);
        if (counts_.disk_bytes > options_.disk_bytes - more_disk) drop_file(entry);
    }
    drop_if([](const Entry& entry) { return !entry.data && entry.path.empty(); });
}

void PrefixStore::await_write(Entry& entry) {
    if (!entry.writing.valid()) return;
    const Status status = entry.writing.get();
    if (status) return;
    log_message(LogLevel::warning, "a prefix could not be kept: {}", status.error().message);
    counts_.disk_bytes -= entry.bytes;
    entry.path.clear();
}

void PrefixStore::drop_data(Entry& entry) {
    if (!entry.data) return;
    await_write(entry);
    entry.data.reset();
    counts_.ram_bytes -= entry.bytes;
}

void PrefixStore::drop_file(Entry& entry) {
    await_write(entry);
    if (entry.path.empty()) return;
    std::error_code ignored;
    fs::remove(std::exchange(entry.path, {}), ignored);
    counts_.disk_bytes -= entry.bytes;
}

void PrefixStore::drop_if(const std::function<bool(const Entry&)>& unwanted) {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
        if (!unwanted(*entry)) {
            ++entry;
            continue;
        }
        drop_data(*entry);
        drop_file(*entry);
        entry = entries_.erase(entry);
    }
}

}  // namespace skiff
