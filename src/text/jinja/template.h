// Jinja as transformers sets it up: an immutable sandbox with trim_blocks, lstrip_blocks and loop controls.
#pragma once

#include <cstdint>
#include <ctime>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "base/result.h"
#include "text/segments.h"

namespace skiff::jinja {

class Value;
struct Statement;

// Templates come with downloaded models, so one rendering may use only this much.
struct Limits {
    int64_t steps = 100'000'000;
    int64_t string_bytes = 64 << 20;  // the output too
    int64_t memory_bytes = 512 << 20;
    int nesting = 1000;  // statements, expressions and macro calls in progress
};

struct RenderOptions {
    std::function<std::tm()> clock;  // the local time when empty
    Limits limits;
};

class Template {
public:
    static Result<Template> parse(std::string_view source);

    // `variables` returns a dict. It runs under the limits, because building values can exceed them.
    Result<std::vector<TextSegment>> render(const std::function<Value()>& variables,
                                            const RenderOptions& options) const;

private:
    explicit Template(std::shared_ptr<const std::vector<Statement>> body) : body_(std::move(body)) {}

    std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace skiff::jinja
