// Copies on the device, in its layouts, of the client's large tensors. Each lasts until its source is written.
#pragma once

#include <map>

#include "ggml_rpc/lease.h"
#include "ggml_rpc/tensor.h"

namespace skiff::ggml_rpc {

// What a kernel needs of a tensor. The type has no symbol.
struct Image {
    enum Kind {
        weight,  // the same elements
        mask,    // f32, in a type that may have more rows, and longer ones
        pages,   // [width, tokens, heads] as the pages of a cache, of which the type may have more
    } kind;
    Tensor source;
    TensorType type;

    bool operator==(const Image&) const = default;
};

class Mirror {
public:
    virtual ~Mirror() = default;

    // Sends whatever the device lacks of an image that this mirror was found for.
    virtual Status refresh(Lease& lease, const Image& image) = 0;
    virtual void note_write(Range written) = 0;
    // Frees the device's memory if nothing in it is of use any more.
    virtual void trim() {}

    Buffer* buffer() const { return buffer_.get(); }

protected:
    LeasedBuffer buffer_;
};

class Mirrors {
public:
    // It touches no device memory. A cache keeps its mirror as it grows.
    std::shared_ptr<Mirror> find(const Image& image);
    void note_write(uint64_t buffer, Range written);
    void note_write(const Tensor& written) { note_write(written.buffer, written.range()); }
    void forget(uint64_t buffer) { by_buffer_.erase(buffer); }
    // Frees what is out of date, and forgets the empty mirrors that nobody else holds.
    void trim();

private:
    struct Entry {
        Image key;
        std::shared_ptr<Mirror> mirror;
    };

    std::map<uint64_t, std::vector<Entry>> by_buffer_;
};

}  // namespace skiff::ggml_rpc
