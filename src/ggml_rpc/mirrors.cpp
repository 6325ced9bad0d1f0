#include "ggml_rpc/mirrors.h"

#include <algorithm>

#include "base/numeric.h"

namespace skiff::ggml_rpc {
namespace {

class WeightMirror : public Mirror {
public:
    explicit WeightMirror(Range source) : source_(source) {}

    Status refresh(Lease& lease, const Image& image) override {
        if (buffer_) return {};
        const Tensor& source = image.source;
        // Without an owner, so that the device copies them.
        SharedBytes plain = {std::span(source.data, source.extent())};
        if (!source.is_dense()) {
            std::vector<std::byte> packed(source.rows() * source.row_bytes());
            pack(source, packed.data());
            plain = SharedBytes::adopt(std::move(packed));
        }
        SKIFF_ASSIGN(buffer_, lease.load(image.type, plain));
        return {};
    }

    void note_write(Range written) override {
        if (written.overlaps(source_)) buffer_.reset();
    }

private:
    Range source_;
};

// All layers read one mask, which changes with every step. Its buffer stays, so that plans keep their bindings.
class MaskMirror : public Mirror {
public:
    explicit MaskMirror(Range source) : source_(source) {}

    Status refresh(Lease& lease, const Image& image) override {
        if (is_current_) return {};
        if (!buffer_) {
            SKIFF_ASSIGN(buffer_, lease.allocate(lease.device().bytes_for(image.type, {})));
        }
        const Tensor& source = image.source;
        const int64_t width = image.type.width(), heads = source.sizes[1];
        std::vector<float> values(source.rows() * width);
        for (int64_t row = 0; row < source.rows(); row++)
            read_floats(source.part(1, row % heads).part(2, row / heads), &values[row * width]);
        SKIFF_TRY(lease.upload({buffer_.get()}, SharedBytes::adopt(std::move(values))));
        is_current_ = true;
        return {};
    }

    void note_write(Range written) override { is_current_ = is_current_ && !written.overlaps(source_); }

    void trim() override {
        if (!is_current_) buffer_.reset();
    }

private:
    Range source_;
    bool is_current_ = false;
};

// A step sends only the pages whose tokens were written since the last one.
class PageMirror : public Mirror {
public:
    explicit PageMirror(const Tensor& source) : first_token_(source.part(1, 0).range()), stride_(source.strides[1]) {}

    Status refresh(Lease& lease, const Image& image) override {
        TensorType one_page = image.type;
        one_page.shape[0] = 1;
        const int64_t page_bytes = lease.device().bytes_for(one_page, {}), length = image.source.sizes[1];
        if (const int64_t pages = image.type.size(0); pages > std::ssize(held_)) {
            buffer_.reset();
            held_.clear();
            SKIFF_ASSIGN(buffer_, lease.reserve(pages * page_bytes + tensor_alignment));
            held_.resize(pages);
        }
        SKIFF_TRY(buffer_->commit(ceil_div(length, page_tokens) * page_bytes + tensor_alignment));
        for (int64_t page = 0; page * page_tokens < length; page++) {
            const int64_t tokens = std::min(page_tokens, length - page * page_tokens);
            if (held_[page] >= tokens) continue;
            const auto plain = plain_page(image.source.part(1, page * page_tokens, tokens), image.type.format);
            std::vector<std::byte> arranged(page_bytes);
            lease.device().import_page(image.type, plain.data(), arranged.data());
            SKIFF_TRY(lease.upload({buffer_.get(), page * page_bytes}, SharedBytes::adopt(std::move(arranged))));
            held_[page] = tokens;
        }
        return {};
    }

    void note_write(Range written) override {
        if (written.end <= first_token_.begin) return;
        // Token t lies within first_token_, moved on by t strides.
        uint64_t first = 0, last = UINT64_MAX;
        if (stride_ > 0) {
            if (written.begin >= first_token_.end) first = (written.begin - first_token_.end) / stride_ + 1;
            last = (written.end - 1 - first_token_.begin) / stride_;
        }
        for (uint64_t page = first / page_tokens; page < held_.size() && page <= last / page_tokens; page++)
            held_[page] = 0;
    }

private:
    static std::vector<std::byte> plain_page(const Tensor& tokens, Format format) {
        const int64_t head_bytes = stored_bytes(format, page_tokens * tokens.width());
        std::vector<std::byte> page(tokens.sizes[2] * head_bytes);
        std::vector<float> values(format == tokens.format ? 0 : tokens.width() * tokens.sizes[1]);
        for (int64_t head = 0; head < tokens.sizes[2]; head++) {
            if (format == tokens.format) {
                pack(tokens.part(2, head), &page[head * head_bytes]);
            } else {
                read_floats(tokens.part(2, head), values.data());
                encode(format, values, &page[head * head_bytes]);
            }
        }
        return page;
    }

    Range first_token_;
    uint64_t stride_;
    std::vector<int64_t> held_;  // by page: how many of its first tokens are up to date
};

std::shared_ptr<Mirror> make_mirror(const Image& image) {
    if (image.kind == Image::weight) return std::make_shared<WeightMirror>(image.source.range());
    if (image.kind == Image::mask) return std::make_shared<MaskMirror>(image.source.range());
    return std::make_shared<PageMirror>(image.source);
}

}  // namespace

std::shared_ptr<Mirror> Mirrors::find(const Image& image) {
    Image key = image;
    if (image.kind == Image::pages) {
        key.source.sizes[1] = 1;
        key.type.shape[0] = 1;
    }
    std::vector<Entry>& entries = by_buffer_[image.source.buffer];
    if (const auto found = std::ranges::find(entries, key, &Entry::key); found != entries.end()) return found->mirror;
    // A cache that is multiplied as a matrix comes in ever longer views, and the shorter ones would pile up.
    for (const Entry& entry : entries)
        if (entry.key.kind == Image::weight && entry.key.source.address == image.source.address)
            entry.mirror->note_write(entry.key.source.range());
    return entries.emplace_back(Entry{key, make_mirror(image)}).mirror;
}

void Mirrors::note_write(uint64_t buffer, Range written) {
    const auto found = by_buffer_.find(buffer);
    if (found == by_buffer_.end()) return;
    for (const Entry& entry : found->second) entry.mirror->note_write(written);
}

void Mirrors::trim() {
    for (auto& [buffer, entries] : by_buffer_) {
        for (const Entry& entry : entries) entry.mirror->trim();
        std::erase_if(entries,
                      [](const Entry& entry) { return !entry.mirror->buffer() && entry.mirror.use_count() == 1; });
    }
}

}  // namespace skiff::ggml_rpc
