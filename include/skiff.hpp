// Skiff's C++17 interface: owners for the handles of skiff.h, whose comments hold here too. Failures are thrown as
// skiff::Error. All of it is inline, so the C interface is the only one between a program and the library.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "skiff.h"

// The inner name changes when a type's layout does, so that parts of a program may have been built with either.
namespace skiff {
inline namespace v1 {

class Error : public std::runtime_error {
public:
    Error(skiff_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
    skiff_status status() const noexcept { return status_; }

private:
    skiff_status status_;
};

using Token = skiff_token;
using OptionalText = std::optional<std::string>;

struct ModelOptions {
    OptionalText device = {};
    int32_t threads = 0;
    int32_t gpu_layers = -1;
    int64_t context_tokens = 0;
    int32_t sequences = 0;
    bool offline = false;
    OptionalText key_type = {}, value_type = {}, chat_template = {}, pooling = {};
    const std::atomic<bool>* stop = nullptr;  // loading gives up once it is true
};

// What is absent has the library's default.
struct GenerateOptions {
    std::optional<int64_t> max_tokens = {}, seed = {};
    std::optional<float> temperature = {};
    std::optional<int32_t> top_k = {};
    std::optional<float> top_p = {}, min_p = {};
    std::optional<int32_t> repeat_last_n = {};
    std::optional<float> repeat_penalty = {}, frequency_penalty = {}, presence_penalty = {};
    std::vector<std::string> stop = {};
    OptionalText json_schema = {}, grammar = {};
    OptionalText tools = {};
    skiff_tool_choice tool_choice = SKIFF_TOOLS_AUTO;
    OptionalText tool_name = {}, template_variables = {};
};

struct Piece {
    skiff_piece_kind kind;
    std::string_view text;  // lasts until the stream is read again
};

struct ToolCall {
    std::string id, name, arguments;
};

struct Reply {
    skiff_finish finish;
    std::string content, reasoning;
    std::vector<ToolCall> calls;
    std::string message;
    std::vector<Token> tokens;
    int64_t prompt_tokens, cached_tokens;
};

namespace detail {

template <auto free>
struct Free {
    template <class T>
    void operator()(T* handle) const noexcept {
        free(handle);
    }
};
template <class T, auto free>
using Owner = std::unique_ptr<T, Free<free>>;

inline void check(skiff_status status) {
    if (status != SKIFF_OK) throw Error(status, skiff_last_error());
}

// Calls a function whose last argument is the place for its result.
template <class T, class Function, class... Arguments>
T* receive(Function function, Arguments... arguments) {
    T* result = nullptr;
    check(function(arguments..., &result));
    return result;
}

inline const char* c_string(const std::string& text) {
    if (text.find('\0') != std::string::npos) throw Error(SKIFF_ERROR_ARGUMENT, "a name or an option has a zero byte");
    return text.c_str();
}
inline const char* c_string(const OptionalText& text) { return text ? c_string(*text) : nullptr; }

template <class Options>
void stop_on(const std::atomic<bool>* flag, Options& options) {
    if (!flag) return;
    options.user_data = const_cast<std::atomic<bool>*>(flag);
    options.should_stop = [](void* data) -> int { return static_cast<const std::atomic<bool>*>(data)->load(); };
}

}  // namespace detail

// Copies share their elements. The default one stands for an input that is left out. <skiff/ops.hpp> has the ops.
class Tensor {
public:
    Tensor() = default;
    explicit Tensor(skiff_tensor* handle) : handle_(handle, skiff_tensor_free) {}
    // Of float or int32_t. It copies them.
    template <class T>
    Tensor(const std::vector<int64_t>& shape, const std::vector<T>& values)
        : Tensor(detail::receive<skiff_tensor>(skiff_tensor_create, type_of<T>(), shape.data(), shape.size(),
                                               values.data(), values.size() * sizeof(T))) {}
    // An f32 without axes, as in `x * 2`.
    template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
    Tensor(Number value) : Tensor({}, std::vector{static_cast<float>(value)}) {}

    skiff_tensor* handle() const noexcept { return handle_.get(); }
    const skiff_tensor_info& info() const {
        if (!handle_) throw Error(SKIFF_ERROR_ARGUMENT, "the tensor is absent");
        return *skiff_tensor_describe(handle());
    }
    std::vector<int64_t> shape() const { return {info().shape, info().shape + info().rank}; }

    // The elements of an evaluated tensor, which last as long as it does.
    const float* floats() const { return elements<float>(); }
    const int32_t* integers() const { return elements<int32_t>(); }

private:
    template <class T>
    static constexpr skiff_type type_of() {
        static_assert(std::is_same_v<T, float> || std::is_same_v<T, int32_t>);
        return std::is_same_v<T, float> ? SKIFF_TYPE_F32 : SKIFF_TYPE_I32;
    }
    template <class T>
    const T* elements() const {
        if (info().type != type_of<T>())
            throw Error(SKIFF_ERROR_ARGUMENT, std::string("the tensor is of ") + info().type_name);
        return static_cast<const T*>(detail::receive<const void>(skiff_tensor_read, handle()));
    }

    std::shared_ptr<skiff_tensor> handle_;
};

namespace detail {

inline std::vector<const skiff_tensor*> handles_of(const std::vector<Tensor>& tensors) {
    std::vector<const skiff_tensor*> handles(tensors.size());
    for (size_t i = 0; i < handles.size(); i++) handles[i] = tensors[i].handle();
    return handles;
}

// Calls a function that gives a tensor for each of these.
template <class Function, class First>
std::vector<Tensor> one_for_each(Function function, First first, const std::vector<Tensor>& tensors) {
    std::vector<skiff_tensor*> results(tensors.size());
    check(function(first, handles_of(tensors).data(), tensors.size(), results.data()));
    return std::vector<Tensor>(results.begin(), results.end());
}

}  // namespace detail

inline std::vector<Tensor> gradients(const Tensor& result, const std::vector<Tensor>& tensors) {
    return detail::one_for_each(skiff_gradients, result.handle(), tensors);
}

class Device {
public:
    explicit Device(const OptionalText& name = {}, int32_t threads = 0)
        : handle_(detail::receive<skiff_device>(skiff_device_open, detail::c_string(name), threads)) {}
    skiff_device* handle() const noexcept { return handle_.get(); }

    Tensor evaluate(const Tensor& tensor) { return evaluate_all({tensor})[0]; }
    std::vector<Tensor> evaluate_all(const std::vector<Tensor>& tensors) {
        return detail::one_for_each(skiff_evaluate, handle(), tensors);
    }

private:
    detail::Owner<skiff_device, skiff_device_free> handle_;
};

class TensorFile {
public:
    explicit TensorFile(const std::string& source)
        : handle_(detail::receive<skiff_file>(skiff_file_open, detail::c_string(source))) {}
    skiff_file* handle() const noexcept { return handle_.get(); }

    std::string path() const { return info().path; }
    std::vector<std::string> names() const { return {info().names, info().names + info().count}; }
    bool contains(const std::string& name) const {
        return std::find(info().names, info().names + info().count, name) != info().names + info().count;
    }
    Tensor operator[](const std::string& name) const {
        return Tensor(detail::receive<skiff_tensor>(skiff_file_get, handle(), detail::c_string(name)));
    }

    static void save(const std::string& path, const std::vector<std::pair<std::string, Tensor>>& tensors) {
        std::vector<const char*> names;
        std::vector<const skiff_tensor*> handles;
        for (const auto& [name, tensor] : tensors) {
            names.push_back(detail::c_string(name));
            handles.push_back(tensor.handle());
        }
        detail::check(skiff_file_save(detail::c_string(path), names.data(), handles.data(), tensors.size()));
    }

private:
    const skiff_file_info& info() const { return *skiff_file_describe(handle()); }

    detail::Owner<skiff_file, skiff_file_free> handle_;
};

class Conversation {
public:
    Conversation() : handle_(detail::receive<skiff_conversation>(skiff_conversation_create)) {}
    skiff_conversation* handle() const noexcept { return handle_.get(); }

    Conversation& add(const std::string& role, std::string_view content) {
        detail::check(skiff_conversation_add(handle(), detail::c_string(role), content.data(), content.size()));
        return *this;
    }
    Conversation& add(const Reply& reply) { return add_json(reply.message); }
    Conversation& add_json(const std::string& message) {
        detail::check(skiff_conversation_add_json(handle(), detail::c_string(message)));
        return *this;
    }

private:
    detail::Owner<skiff_conversation, skiff_conversation_free> handle_;
};

// A range of pieces, which can be read once.
class Stream {
public:
    explicit Stream(skiff_stream* handle) noexcept : handle_(handle) {}
    skiff_stream* handle() const noexcept { return handle_.get(); }

    // Nothing at the end.
    std::optional<Piece> next() {
        const auto* piece = detail::receive<const skiff_piece>(skiff_stream_next, handle(), -1);
        if (!piece) return std::nullopt;
        return Piece{piece->kind, {piece->text, piece->text_size}};
    }
    void cancel() noexcept { skiff_stream_cancel(handle()); }

    Reply finish() {
        const skiff_reply& from = *detail::receive<const skiff_reply>(skiff_stream_finish, handle());
        std::vector<ToolCall> calls(from.call_count);
        for (size_t i = 0; i < calls.size(); i++)
            calls[i] = {from.calls[i]->id, from.calls[i]->name, from.calls[i]->arguments};
        return {from.finish,
                {from.content, from.content_size},
                {from.reasoning, from.reasoning_size},
                std::move(calls),
                from.message,
                {from.tokens, from.tokens + from.token_count},
                from.prompt_tokens,
                from.cached_tokens};
    }

    class Iterator {
    public:
        using iterator_category = std::input_iterator_tag;
        using value_type = Piece;
        using difference_type = std::ptrdiff_t;
        using pointer = const Piece*;
        using reference = const Piece&;

        Iterator() = default;
        explicit Iterator(Stream& stream) : stream_(&stream), piece_(stream.next()) {}

        const Piece& operator*() const { return *piece_; }
        const Piece* operator->() const { return &*piece_; }
        Iterator& operator++() {
            piece_ = stream_->next();
            return *this;
        }
        void operator++(int) { ++*this; }
        bool operator==(const Iterator& other) const { return piece_.has_value() == other.piece_.has_value(); }
        bool operator!=(const Iterator& other) const { return !(*this == other); }

    private:
        Stream* stream_ = nullptr;
        std::optional<Piece> piece_;
    };
    Iterator begin() { return Iterator(*this); }
    Iterator end() { return {}; }

private:
    detail::Owner<skiff_stream, skiff_stream_free> handle_;
};

class Model {
public:
    explicit Model(const std::string& source, const ModelOptions& options = {}) {
        skiff_model_options plain;
        skiff_model_options_init(&plain, sizeof plain);
        plain.device = detail::c_string(options.device);
        plain.threads = options.threads;
        plain.gpu_layers = options.gpu_layers;
        plain.context_tokens = options.context_tokens;
        plain.sequences = options.sequences;
        plain.offline = options.offline;
        plain.key_type = detail::c_string(options.key_type);
        plain.value_type = detail::c_string(options.value_type);
        plain.chat_template = detail::c_string(options.chat_template);
        plain.pooling = detail::c_string(options.pooling);
        detail::stop_on(options.stop, plain);
        handle_.reset(detail::receive<skiff_model>(skiff_model_load, detail::c_string(source), &plain));
    }
    skiff_model* handle() const noexcept { return handle_.get(); }
    const skiff_model_info& info() const { return *skiff_model_describe(handle()); }

    std::vector<Token> tokenize(std::string_view text, uint32_t flags = SKIFF_TOKENS_ADD_SPECIAL) const {
        Token* tokens = nullptr;
        size_t count = 0;
        detail::check(skiff_tokenize(handle(), text.data(), text.size(), flags, &tokens, &count));
        const detail::Owner<Token, skiff_free> owner(tokens);
        return {tokens, tokens + count};
    }
    std::string detokenize(const std::vector<Token>& tokens, uint32_t flags = 0) const {
        char* text = nullptr;
        size_t size = 0;
        detail::check(skiff_detokenize(handle(), tokens.data(), tokens.size(), flags, &text, &size));
        const detail::Owner<char, skiff_free> owner(text);
        return {text, size};
    }

    Stream generate(std::string_view prompt, const GenerateOptions& options = {}) {
        return start(options, skiff_generate, prompt.data(), prompt.size());
    }
    Stream generate_from_tokens(const std::vector<Token>& prompt, const GenerateOptions& options = {}) {
        return start(options, skiff_generate_from_tokens, prompt.data(), prompt.size());
    }
    Stream chat(const Conversation& conversation, const GenerateOptions& options = {}) {
        return start(options, skiff_chat, conversation.handle());
    }

    // It gives up once `stop` is true.
    Tensor embed(const std::vector<std::string>& texts, const std::atomic<bool>* stop = nullptr) {
        std::vector<const char*> starts(texts.size());
        std::vector<size_t> sizes(texts.size());
        for (size_t i = 0; i < texts.size(); i++) {
            starts[i] = texts[i].data();
            sizes[i] = texts[i].size();
        }
        skiff_embed_options plain;
        skiff_embed_options_init(&plain, sizeof plain);
        detail::stop_on(stop, plain);
        return Tensor(
            detail::receive<skiff_tensor>(skiff_embed, handle(), starts.data(), sizes.data(), texts.size(), &plain));
    }

private:
    template <class Function, class... Prompt>
    Stream start(const GenerateOptions& options, Function function, Prompt... prompt) {
        skiff_generate_options plain;
        skiff_generate_options_init(&plain, sizeof plain);
        plain.max_tokens = options.max_tokens.value_or(plain.max_tokens);
        plain.seed = options.seed.value_or(plain.seed);
        plain.temperature = options.temperature.value_or(plain.temperature);
        plain.top_k = options.top_k.value_or(plain.top_k);
        plain.top_p = options.top_p.value_or(plain.top_p);
        plain.min_p = options.min_p.value_or(plain.min_p);
        plain.repeat_last_n = options.repeat_last_n.value_or(plain.repeat_last_n);
        plain.repeat_penalty = options.repeat_penalty.value_or(plain.repeat_penalty);
        plain.frequency_penalty = options.frequency_penalty.value_or(plain.frequency_penalty);
        plain.presence_penalty = options.presence_penalty.value_or(plain.presence_penalty);
        std::vector<const char*> stops(options.stop.size());
        for (size_t i = 0; i < stops.size(); i++) stops[i] = detail::c_string(options.stop[i]);
        plain.stop = stops.data();
        plain.stop_count = stops.size();
        plain.json_schema = detail::c_string(options.json_schema);
        plain.grammar = detail::c_string(options.grammar);
        plain.tools = detail::c_string(options.tools);
        plain.tool_choice = options.tool_choice;
        plain.tool_name = detail::c_string(options.tool_name);
        plain.template_variables = detail::c_string(options.template_variables);
        return Stream(detail::receive<skiff_stream>(function, handle(), prompt..., &plain));
    }

    detail::Owner<skiff_model, skiff_model_free> handle_;
};

}  // namespace v1
}  // namespace skiff
