#pragma once

#include <map>

#include "backends/openvino/state.h"

namespace skiff::openvino {

// Says when each buffer last changed, so that a session can tell whether its variables still agree with the pages.
class WriteClock {
public:
    void note_write(const Buffer* buffer) { last_writes_[buffer] = ++now_; }
    uint64_t now() const { return now_; }
    bool has_changed(const Buffer* buffer, uint64_t since) const {
        const auto found = last_writes_.find(buffer);
        return found != last_writes_.end() && found->second > since;
    }

private:
    std::map<const Buffer*, uint64_t> last_writes_;
    uint64_t now_ = 0;
};

// A compiled model and its request. All plans whose translations have one identity share it.
class Session {
public:
    Session(Ir source, CompiledModel model) : source_(std::move(source)), model_(std::move(model)) {}

    const std::string& identity() const { return source_.identity(); }
    Status run(const Translation& translation, const Bindings& bindings, WriteClock& clock);

private:
    bool can_go_on(std::span<const GroupStep> steps, std::span<const BufferRef> planes, const WriteClock& clock) const;
    Status infer(const Translation& translation, const Bindings& bindings, const WriteClock& clock);
    Status store_results(const Translation& translation, const Bindings& bindings, WriteClock& clock);

    Ir source_;  // holds the model's literals
    CompiledModel model_;
    std::optional<Request> request_;
    std::vector<RowLog> logs_;       // one for each group
    std::vector<BufferRef> planes_;  // that they are of,
    uint64_t agreed_at_ = 0;         // as they were at this time
};

}  // namespace skiff::openvino
