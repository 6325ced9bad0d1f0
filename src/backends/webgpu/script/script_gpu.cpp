#include "backends/webgpu/script/script_gpu.h"

#include <fmt/format.h>

#include <atomic>
#include <sstream>

namespace skiff::webgpu {
namespace {

// `words` is a method's name and its operands, in JSON.
Result<std::string> ask(const ScriptCall& call, const std::string& words, std::span<const std::byte> input = {},
                        std::span<std::byte> output = {}) {
    const std::string answer = call("[" + words + "]", input, output);
    if (answer.starts_with('+')) return answer.substr(1);
    return Error{answer.substr(1)};
}

template <class Items, class Write>
std::string json_list(const Items& items, const Write& write) {
    std::string list;
    for (const auto& item : items) list += (list.empty() ? "" : ",") + write(item);
    return "[" + list + "]";
}

class ScriptGpu : public Gpu {
public:
    ScriptGpu(ScriptCall call, Adapter description) : Gpu(std::move(description)), call_(std::move(call)) {}

    Result<Owned> create_buffer(int64_t bytes) override { return make("createBuffer", std::to_string(bytes)); }
    Result<Owned> compile(const std::string& source, std::span<const WgslBinding> bindings) override {
        const auto kind = [](const WgslBinding& binding) { return std::to_string(static_cast<int>(binding.kind)); };
        return make("compile", json_list(bindings, kind), std::as_bytes(std::span(source)));
    }
    Result<Owned> bind(const Object& pipeline, std::span<const Range> ranges) override {
        return make("bind", fmt::format("{},{}", id_of(&pipeline), json_list(ranges, written)));
    }

    Status write(const Range& destination, const std::byte* source) override {
        return order(R"("write",)" + written(destination), {source, static_cast<size_t>(destination.bytes)});
    }
    Status copy(const Range& destination, const Range& source) override {
        return order(fmt::format(R"("copy",{},{})", written(destination), written(source)));
    }
    Status run(std::span<const Dispatch> dispatches) override {
        const auto numbers = [](const Dispatch& it) {
            return fmt::format("[{},{},{}]", id_of(it.pipeline), id_of(it.bind_group), fmt::join(it.workgroups, ","));
        };
        return order(R"("run",)" + json_list(dispatches, numbers));
    }
    Status read(std::byte* destination, const Range& source) override {
        return order(R"("read",)" + written(source), {}, {destination, static_cast<size_t>(source.bytes)});
    }
    Status wait() override { return order(R"("wait")"); }

private:
    struct Numbered : Object {
        Numbered(ScriptGpu& owner, int64_t number) : gpu(owner), id(number) {}
        // It fails only once the device is lost, which the next call reports.
        ~Numbered() override { static_cast<void>(gpu.order(fmt::format(R"("release",{})", id))); }
        ScriptGpu& gpu;
        int64_t id;
    };

    static int64_t id_of(const Object* object) { return static_cast<const Numbered*>(object)->id; }
    static std::string written(const Range& range) {
        return fmt::format("[{},{},{}]", id_of(range.buffer), range.offset, range.bytes);
    }

    Status order(const std::string& words, std::span<const std::byte> input = {}, std::span<std::byte> output = {}) {
        SKIFF_TRY(ask(call_, words, input, output));
        return {};
    }
    Result<Owned> make(std::string_view method, const std::string& operands, std::span<const std::byte> input = {}) {
        auto object = std::make_unique<Numbered>(*this, ++count_);
        SKIFF_TRY(order(fmt::format(R"("{}",{},{})", method, object->id, operands), input));
        return object;
    }

    ScriptCall call_;
    std::atomic<int64_t> count_ = 0;
};

}  // namespace

Result<Adapter> describe_script_adapter(const ScriptCall& call) {
    SKIFF_ASSIGN(const std::string answer, ask(call, R"("describe")"));
    Adapter adapter = {.driver = "the browser's WebGPU"};
    std::string kind;
    int widest_subgroup = 0;
    std::istringstream words(answer);
    words >> kind >> adapter.least_subgroup_size >> widest_subgroup >> adapter.features.native.integer_dot >>
        adapter.largest_binding >> adapter.largest_uniform_binding >> adapter.storage_bindings >>
        adapter.uniform_bindings >> adapter.workgroup_memory_bytes >> adapter.largest_workgroup >> std::ws;
    if (!std::getline(words, adapter.name)) return fail("WebGPU's adapter is not understood: {}", answer);
    adapter.kind = kind == "software"   ? Adapter::software
                   : kind == "discrete" ? Adapter::discrete
                                        : Adapter::integrated;
    adapter.features.enables_subgroups = widest_subgroup > 1;
    adapter.features.exact_subgroups = widest_subgroup == adapter.least_subgroup_size;
    return adapter;
}

Result<std::unique_ptr<Gpu>> open_script_gpu(ScriptCall call, Adapter adapter) {
    SKIFF_TRY(ask(call, R"("open")"));
    return std::make_unique<ScriptGpu>(std::move(call), std::move(adapter));
}

}  // namespace skiff::webgpu
