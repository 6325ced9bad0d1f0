// Runs one client's graphs on one device.
#pragma once

#include <list>

#include "ggml_rpc/launcher.h"
#include "ggml_rpc/program.h"

namespace skiff::ggml_rpc {

class Executor {
public:
    Executor(std::unique_ptr<Lease> lease, const ClientMemory& memory, uint32_t device)
        : lease_(std::move(lease)), memory_(memory), device_(device), launcher_(*lease_) {}
    Executor(const Executor&) = delete;
    Executor& operator=(const Executor&) = delete;
    ~Executor() { static_cast<void>(lease_->finish()); }

    Status compute(std::vector<std::byte> graph);
    Status recompute();  // the last graph
    void note_write(uint64_t buffer, Range written) { mirrors_.note_write(buffer, written); }
    // Before the buffer is released.
    void forget(uint64_t buffer);

    const Device& device() const { return lease_->device(); }
    std::string summary() const;

private:
    struct Program {
        std::vector<std::byte> graph;  // as the client sent it
        std::vector<ProgramStep> steps;
        std::vector<std::shared_ptr<Plan>> plans;  // by step
    };

    Status prepare_program();

    std::unique_ptr<Lease> lease_;
    const ClientMemory& memory_;
    uint32_t device_;
    Mirrors mirrors_;
    Launcher launcher_;
    std::optional<std::vector<std::byte>> last_graph_;
    std::list<Program> programs_;  // the latest first
    int64_t graphs_ = 0, launches_ = 0;
};

}  // namespace skiff::ggml_rpc
