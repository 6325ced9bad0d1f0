#pragma once

#include <array>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "graph/model_graph.h"
#include "layers/model_source.h"
#include "layers/task.h"

namespace skiff {

struct CacheFormats {
    Format keys = Format::f16;
    Format values = Format::f16;
};

enum class Holds { reals, integers };

// Says that rows of an input are rows of a stored tensor, so that an adapter of that tensor finds them. Rows are
// counted through all the matrices of a stack.
struct RowOrigin {
    size_t input;
    std::string tensor;
    std::vector<int64_t> shape;                  // the tensor's
    std::function<int64_t(int64_t)> stored_row;  // for each row of the input; -1 if it is from another tensor
    bool transposed = false;                     // the input has those rows as the columns of its matrices
};

struct TracedModel {
    ModelGraph model;
    std::set<std::string, std::less<>> tensors;   // the names of those it uses
    std::vector<std::string> ignored_prefixes;    // of others that the file may have
    std::set<std::string, std::less<>> built_in;  // those that constants were computed from
    std::vector<RowOrigin> origins;
    int64_t trained_context = 0;
    std::optional<int64_t> vocabulary_size;  // where the output is not logits
    bool encoder = false;
    bool causal = true;              // if not, a sequence must lie in one step
    bool learned_positions = false;  // then no context can be longer than the trained one

    // An input that has other contents when the context is longer than `threshold`.
    struct LongContextInput {
        size_t index;
        int64_t threshold;
        WeightLoader load;
    };
    std::vector<LongContextInput> long_context_inputs;
    // Call it once the context's length is settled, and before the weights load.
    void fit_to_context(int64_t tokens);
};

// What a family is traced with. Like Graph, it keeps the first error and goes on with harmless stand-ins: sizes are
// then 1 and values are absent. So a family needs no error handling, beyond ending its loops when ok() turns false.
class ModelBuilder {
public:
    ModelBuilder(const ModelSource& source, std::string family, CacheFormats formats, Task task = {});
    // Goes on with a finished model, to attach a drafter from another file.
    ModelBuilder(const ModelSource& source, std::string family, CacheFormats formats, TracedModel target);

    Graph& graph() { return traced_.model.graph; }
    bool ok() const { return traced_.model.graph.status().ok(); }
    void set_error(Error error) { graph().set_error(std::move(error)); }
    Result<TracedModel> finish() &&;

    // Settings, whose keys lie under the family's name. Without a fallback, a missing one is an error.
    std::string full_key(std::string_view key) const;
    bool has(std::string_view key) const { return source_.has_key(full_key(key)); }
    int64_t size(std::string_view key, std::optional<int64_t> fallback = {});  // at least 1
    int64_t count(std::string_view key, int64_t fallback);                     // may be 0
    float number(std::string_view key, std::optional<float> fallback = {});    // finite and not negative
    std::string word(std::string_view key, std::string_view fallback);
    bool flag(std::string_view key, bool fallback) { return integer(key, fallback, 0, 1) != 0; }

    // Arrays, which are empty after an error. Their integers may have any value.
    bool is_array(std::string_view key) const { return source_.is_array(full_key(key)); }
    std::vector<int64_t> integers(std::string_view key);
    std::vector<float> numbers(std::string_view key);
    // One block's share of a setting that is either a single value or an array with one for each block.
    int64_t block_size(std::string_view key, int64_t block, std::optional<int64_t> fallback = {});   // at least 1
    int64_t block_count(std::string_view key, int64_t block, std::optional<int64_t> fallback = {});  // may be 0
    float block_number(std::string_view key, int64_t block, std::optional<float> fallback = {});

    int64_t trained_context() const { return traced_.trained_context; }
    const Task& task() const { return task_; }
    bool causal() const { return traced_.causal; }
    // For a family without logits, whose tokens see each other both ways. Call it first.
    void set_encoder();
    void set_vocabulary_size(int64_t size) { traced_.vocabulary_size = size; }
    void set_learned_positions() { traced_.learned_positions = true; }
    // A drafter is traced after the model's output. A weight or a plane that it asks for again is the same input.
    void set_draft_pass(DraftPass pass) { traced_.model.draft = std::move(pass); }

    // Weights. Matrices stay in their stored format; vectors become f32.
    bool has_tensor(const std::string& name) const { return source_.tensor(name).has_value(); }
    int64_t rows_of(const std::string& name);
    int64_t elements_of(const std::string& name) const;  // 0 if it is missing
    Value matrix(const std::string& name, int64_t rows, int64_t columns);
    Value vector(const std::string& name, int64_t size);
    // The same for any number of axes. Those of size 1 need not be in the file.
    Value weight(const std::string& name, const std::vector<int64_t>& shape);
    Value floats(const std::string& name, const std::vector<int64_t>& shape);
    // For a weight that must be rearranged as it loads: take() the stored tensor, and give its new form to input().
    std::optional<SourceTensor> take(const std::string& name, const std::vector<int64_t>& shape,
                                     Holds holds = Holds::reals);
    Value input(std::string name, TensorType type, InputSource source);
    // Such a weight also needs a RowOrigin for each tensor that it has rows of. Returns it.
    Value note_rows(const Value& weight, const std::string& name,
                    std::function<int64_t(int64_t)> stored_row = std::identity(), bool transposed = false);
    // Lets the file have a tensor that does not affect the result.
    void ignore(const std::string& name) { traced_.tensors.insert(name); }
    void ignore_all(std::string prefix) { traced_.ignored_prefixes.push_back(std::move(prefix)); }
    // One tensor that holds several weights, one after another.
    std::vector<Value> matrices(const std::string& name, const std::vector<int64_t>& rows, int64_t columns);
    std::vector<Value> vectors(const std::string& name, const std::vector<int64_t>& sizes);
    // A small vector that shapes the graph itself, and so is read now. No adapter can change it.
    std::vector<float> read_vector(const std::string& name, int64_t size);
    Value constant(std::string name, Shape shape, std::vector<float> values);
    // Other values for the latest constant, in a context longer than `threshold`.
    void set_for_long_contexts(int64_t threshold, std::vector<float> values);

    // For layers. Families leave steps and caches to them.
    Value step(StepInput input, const Paging& paging = {});
    const CacheFormats& cache_formats() const { return formats_; }
    // [pages, heads, page_tokens, width], in the user's format unless one is given. An f32 plane is laid out plainly.
    Value cache(std::string name, CachePlane plane, int64_t heads, int64_t width, const Paging& paging = {},
                std::optional<Format> format = {});
    // f32[slots, shape...]. StepInput says which slots to read and write.
    Value state(std::string name, const std::vector<int64_t>& shape);

private:
    int64_t integer(std::string_view key, std::optional<int64_t> fallback, int64_t least, int64_t most,
                    std::optional<int64_t> block = {});
    float real(std::string_view key, std::optional<float> fallback, std::optional<int64_t> block);
    std::vector<Value> split(const std::string& name, Format format, WeightLoader load,
                             const std::vector<Shape>& shapes);
    Value new_input(std::string name, TensorType type, InputSource source);
    int group_of(const Paging& paging);
    void settle_causal();

    const ModelSource& source_;
    std::string family_;
    std::string input_prefix_;  // keeps the names of a second file apart
    CacheFormats formats_;
    Task task_;
    TracedModel traced_;
    std::vector<std::array<Value, step_input_count>> steps_;  // by group
};

// The last axis, or 1 after an error.
inline int64_t width_of(const Value& x) { return x ? x.type.width() : 1; }

}  // namespace skiff
