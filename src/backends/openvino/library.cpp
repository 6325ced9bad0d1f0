#include "backends/openvino/library.h"

#include <algorithm>

#include "base/shared_library.h"
#include "base/strings.h"

namespace skiff::openvino {
namespace {

struct RankedSizes {
    int64_t rank;
    int64_t* sizes;
};

struct NameList {
    char** names;
    size_t count;
};

// clang-format off
#define SKIFF_OPENVINO_FUNCTIONS(X) \
    X(const char*, get_last_err_msg, ()) \
    X(void, free, (const char*)) \
    X(int, core_create, (void**)) \
    X(int, core_get_available_devices, (void*, NameList*)) \
    X(void, available_devices_free, (NameList*)) \
    X(int, core_get_property, (void*, const char*, const char*, char**)) \
    X(int, core_read_model_from_memory_buffer, (void*, const char*, size_t, void*, void**)) \
    X(int, core_compile_model, (void*, void*, const char*, size_t, void**, ...)) \
    X(void, model_free, (void*)) \
    X(int, compiled_model_create_infer_request, (void*, void**)) \
    X(void, compiled_model_free, (void*)) \
    X(int, infer_request_set_input_tensor_by_index, (void*, size_t, void*)) \
    X(int, infer_request_get_output_tensor_by_index, (void*, size_t, void**)) \
    X(int, infer_request_infer, (void*)) \
    X(void, infer_request_free, (void*)) \
    X(int, tensor_create_from_host_ptr, (Element, RankedSizes, const void*, void**)) \
    X(int, tensor_get_byte_size, (void*, size_t*)) \
    X(int, tensor_data, (void*, void**)) \
    X(void, tensor_free, (void*))
// clang-format on

// Filled by plugins(). The core is never freed, since its plug-ins' threads outlive main().
struct Functions {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SKIFF_DECLARE(result, name, parameters) result(*name) parameters;
    SKIFF_OPENVINO_FUNCTIONS(SKIFF_DECLARE)
#undef SKIFF_DECLARE
    void* core;
} ov;

Status check_call(int status, std::string_view doing) {
    if (status == 0) return {};
    const char* text = ov.get_last_err_msg();
    std::string reason(trim(text ? text : "no reason given"));
    std::ranges::replace(reason, '\n', ' ');
    return fail("OpenVINO failed while {}: {}", doing, reason);
}

// For the functions that give a handle through their last parameter.
template <class Make, class... Arguments>
Result<Handle> create(std::string_view doing, void (*release)(void*), Make make, Arguments... arguments) {
    void* made = nullptr;
    SKIFF_TRY(check_call(make(arguments..., &made), doing));
    return Handle(made, release);
}

Result<Handle> wrap(Element element, Sizes sizes, const void* data) {
    static const float nothing = 0;  // even an empty tensor needs an address
    return create("wrapping a tensor", ov.tensor_free, ov.tensor_create_from_host_ptr, element,
                  RankedSizes{std::ssize(sizes), sizes.data()}, data ? data : &nothing);
}

Result<std::vector<Plugin>> find_plugins() {
    std::vector<std::string> names = {"libopenvino_c.so"};
#ifdef SKIFF_OPENVINO_FOLDER
    names.emplace_back(SKIFF_OPENVINO_FOLDER "/libopenvino_c.so");
#endif
    const Result<SharedLibrary> library = SharedLibrary::open(names);
    if (!library) return library.error().within("no OpenVINO (./dev install openvino, and build again)");
#define SKIFF_BIND(result, name, parameters) SKIFF_TRY(library->bind(ov.name, "ov_" #name));
    SKIFF_OPENVINO_FUNCTIONS(SKIFF_BIND)
#undef SKIFF_BIND
    SKIFF_TRY(check_call(ov.core_create(&ov.core), "starting"));
    NameList list = {};
    SKIFF_TRY(check_call(ov.core_get_available_devices(ov.core, &list), "listing its devices"));
    std::vector<Plugin> found;
    for (const char* name : std::span(list.names, list.count)) {
        char* product = nullptr;
        ov.core_get_property(ov.core, name, "FULL_DEVICE_NAME", &product);
        found.push_back({name, std::string(trim(product ? product : name))});
        ov.free(product);
    }
    ov.available_devices_free(&list);
    if (found.empty()) return fail("OpenVINO has no plug-in with a device");
    std::ranges::sort(found, {}, &Plugin::name);
    return found;
}

}  // namespace

const Result<std::vector<Plugin>>& plugins() {
    static const Result<std::vector<Plugin>> found = find_plugins();
    return found;
}

Status Request::set_parameter(int index, Element element, Sizes sizes, const void* data) {
    SKIFF_ASSIGN(const Handle tensor, wrap(element, std::move(sizes), data));
    return check_call(ov.infer_request_set_input_tensor_by_index(handle_.get(), index, tensor.get()),
                      "taking an input");
}

Status Request::run() { return check_call(ov.infer_request_infer(handle_.get()), "running a step"); }

Result<std::span<const std::byte>> Request::result(int index) const {
    constexpr std::string_view doing = "giving a result";
    SKIFF_ASSIGN(const Handle tensor,
                 create(doing, ov.tensor_free, ov.infer_request_get_output_tensor_by_index, handle_.get(), index));
    size_t bytes = 0;
    void* data = nullptr;
    SKIFF_TRY(check_call(ov.tensor_get_byte_size(tensor.get(), &bytes), doing));
    if (bytes > 0) SKIFF_TRY(check_call(ov.tensor_data(tensor.get(), &data), doing));
    return std::span(static_cast<const std::byte*>(data), bytes);
}

Result<CompiledModel> CompiledModel::compile(std::string_view xml, std::span<const std::byte> memory,
                                             const Plugin& plugin, Settings settings) {
    SKIFF_ASSIGN(const Handle constants, wrap(Element::u8, {std::ssize(memory)}, memory.data()));
    SKIFF_ASSIGN(const Handle model, create("reading the graph", ov.model_free, ov.core_read_model_from_memory_buffer,
                                            ov.core, xml.data(), xml.size(), constants.get()));
    // Left to itself, the CPU's plug-in computes in bf16 where it can, and keeps keys and values in 8 bits.
    const size_t words = plugin.name == "CPU" ? 8 : 0;
    void* compiled = nullptr;
    SKIFF_TRY(check_call(ov.core_compile_model(ov.core, model.get(), plugin.name.c_str(), words, &compiled,  //
                                               "INFERENCE_PRECISION_HINT", "f32",                            //
                                               "KV_CACHE_PRECISION", settings.exact ? "f32" : "f16",         //
                                               "DYNAMIC_QUANTIZATION_GROUP_SIZE", settings.exact ? "0" : "32",
                                               "INFERENCE_NUM_THREADS", std::to_string(settings.threads).c_str()),
                         fmt::format("compiling for its {}", plugin.name)));
    return CompiledModel(Handle(compiled, ov.compiled_model_free));
}

Result<Request> CompiledModel::create_request() const {
    SKIFF_ASSIGN(Handle request, create("preparing to run", ov.infer_request_free,
                                        ov.compiled_model_create_infer_request, handle_.get()));
    return Request(std::move(request));
}

}  // namespace skiff::openvino
