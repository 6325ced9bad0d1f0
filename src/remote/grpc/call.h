// What the two ends of a streaming call share.
#pragma once

#include "remote/grpc/library.h"

namespace skiff::remote {

class StreamingCall : public Link {
public:
    Status send(std::span<const std::byte> message, Patience patience) override;
    Result<Bytes> receive(Patience patience) override;
    Status status() override;
    std::string peer() const override;

protected:
    // A batch of operations. Its address is its tag.
    struct Batch {
        bool is_pending = false, succeeded = false;
    };

    StreamingCall(const Grpc& library, std::unique_ptr<CompletionQueue> own_queue)
        : grpc(library), queue(std::move(own_queue)) {}

    void start(Batch& batch, std::span<const grpc_op> operations);
    // Whether it was done in time.
    bool wait(const Batch& batch, Patience patience);
    Status run(const grpc_op& operation, Patience patience);
    // The destructor of each end must call it, while the targets of `opening` and `ending` last.
    void hang_up();
    // Once `ending` is done.
    virtual Error reason_for_end() const = 0;

    const Grpc& grpc;
    std::unique_ptr<CompletionQueue> queue;
    grpc_call* call = nullptr;
    Batch opening, ending;

private:
    Error close();

    Status status_;
};

}  // namespace skiff::remote
