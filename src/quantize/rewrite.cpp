#include "quantize/rewrite.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "base/log.h"
#include "base/numeric.h"
#include "base/strings.h"
#include "base/thread_pool.h"
#include "quantize/encoder.h"

namespace skiff::quantize {
namespace {

constexpr uint32_t quantization_version = 2;
constexpr int64_t job_weights = 1 << 17;
constexpr int64_t jobs_between_reports = 16;  // for each thread

// Files of importance have none for these.
bool is_vocabulary_table(const std::string& name) { return is_embedding(name) || name == "output.weight"; }

int64_t matrix_count(const TensorInfo& tensor) {
    return tensor.elements() / (tensor.shape.back() * tensor.shape.end()[-2]);
}

Status attach_importance(Plan& plan, const Importance& importance) {
    int64_t found = 0;
    std::vector<std::string> missing;
    for (PlannedTensor& tensor : plan.tensors) {
        const StoredTensor& source = tensor.source;
        const auto entry = importance.entries.find(source.name);
        found += entry != importance.entries.end();
        if (tensor.format == source.format || !is_quantized(tensor.format)) continue;
        if (entry == importance.entries.end()) {
            if (!is_vocabulary_table(source.name)) missing.push_back(source.name);
            continue;
        }
        const int64_t given = std::ssize(entry->second.sums), needed = matrix_count(source) * source.shape.back();
        if (given != needed)
            return fail("the importance matrix is another model's: it has {} values for {}, which needs {}", given,
                        printable(source.name), needed);
        tensor.importance = entry->second.means();
    }
    if (found == 0) return fail("the importance matrix is another model's: it names none of this one's tensors");
    if (!missing.empty())
        log_message(LogLevel::warning, "the importance matrix lacks {} tensors, such as {}", missing.size(),
                    printable(missing[0]));
    plan.metadata.set("quantize.imatrix.entries_count", static_cast<uint32_t>(importance.entries.size()));
    plan.metadata.set("quantize.imatrix.chunks_count", static_cast<uint32_t>(importance.chunks));
    return {};
}

// NaN compares as larger than any number.
bool within(std::span<const float> values, float limit) {
    int32_t largest = 0;
    for (const float value : values) largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
    return largest <= std::bit_cast<int32_t>(limit);
}

// The output matrix is seldom measured, but its input comes straight from a norm, whose weight and bias say how large
// each column is.
Status estimate_output_importance(Plan& plan, const ModelFile& file) {
    const std::string name = file.find("output.weight") ? "output.weight" : "token_embd.weight";
    const auto output = std::ranges::find_if(plan.tensors, [&](const auto& t) { return t.source.name == name; });
    if (output == plan.tensors.end() || output->source.shape.size() != 2 || !output->importance.empty()) return {};
    if (output->source.elements() == 0) return {};  // it may claim any number of columns
    std::vector<float> squares(output->source.shape[1]);
    for (const char* part : {"output_norm.weight", "output_norm.bias"}) {
        const StoredTensor* vector = file.find(part);
        if (!vector || !can_decode(vector->format) || vector->elements() != std::ssize(squares)) break;
        SKIFF_ASSIGN(const std::vector<float> values, vector->load_floats());
        for (size_t i = 0; i < values.size(); i++) squares[i] += values[i] * values[i];
        if (within(squares, 0x1p60f)) output->importance = squares;
    }
    return {};
}

// That of the type which holds most weights.
void keep_file_type(Plan& plan) {
    if (plan.metadata.contains("general.file_type")) return;
    std::map<Format, int64_t> weights;
    for (const PlannedTensor& tensor : plan.tensors) weights[tensor.format] += tensor.source.elements();
    const Format most = std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; })->first;
    if (const auto mix = find_mix(most == Format::mxfp4 ? "mxfp4_moe" : info(most).name))
        plan.metadata.set("general.file_type", (*mix)->file_type);
}

class TensorEncoder {
public:
    TensorEncoder(ThreadPool& pool, const ProgressSink& progress)
        : pool_(pool), progress_(progress), values_(pool.size()) {}

    Result<SharedBytes> load(const PlannedTensor& tensor) {
        SKIFF_TRY(progress_(done_));
        SKIFF_ASSIGN(SharedBytes source, tensor.source.load());
        if (tensor.format != tensor.source.format) return encode(tensor, source);
        done_ += tensor.source.elements();
        return source;
    }

private:
    Result<SharedBytes> encode(const PlannedTensor& tensor, const SharedBytes& source) {
        const TensorInfo result = tensor.result();
        const std::shared_ptr<std::byte[]> stored(new (std::nothrow) std::byte[result.byte_size()]);
        if (!stored)
            return fail("out of memory: {} needs {}", printable(result.name), format_bytes(result.byte_size()));
        const int64_t columns = result.shape.back(), rows = result.shape.end()[-2];
        const int64_t job_rows = ceil_div(job_weights, columns), matrix_jobs = ceil_div(rows, job_rows);
        const int64_t jobs = matrix_jobs * matrix_count(result), round = jobs_between_reports * pool_.size();
        const auto first_weight = [&](int64_t job) {
            return (job / matrix_jobs * rows + job % matrix_jobs * job_rows) * columns;
        };
        // Blocks keep their scales in f16.
        const bool wide = tensor.format == Format::f32 || tensor.format == Format::bf16;
        const float limit = wide ? 0x1.fep127f : 65504;

        std::atomic<bool> out_of_range = false, out_of_memory = false;
        const auto run_job = [&](int64_t job, std::vector<float>& values) {
            const int64_t first = first_weight(job);
            values.resize(first_weight(job + 1) - first);
            decode(tensor.source.format, &source.bytes[stored_bytes(tensor.source.format, first)], values);
            std::span<const float> importance = tensor.importance;
            if (!importance.empty()) importance = importance.subspan(job / matrix_jobs * columns, columns);
            if (within(values, limit))
                encode_rows(tensor.format, values, columns, importance, &stored[stored_bytes(tensor.format, first)]);
            else
                out_of_range = true;
        };
        for (int64_t job = 0; job < jobs; job += round) {
            const int64_t count = std::min(round, jobs - job);
            pool_.for_each(count, [&](int64_t item, int thread) {
                try {
                    run_job(job + item, values_[thread]);
                } catch (const std::bad_alloc&) {
                    out_of_memory = true;
                }
            });
            if (out_of_memory) return fail("out of memory");
            if (out_of_range)
                return fail("tensor {} has a value that is not finite, or too large for {}", printable(result.name),
                            info(tensor.format).name);
            SKIFF_TRY(progress_(done_ += first_weight(job + count) - first_weight(job)));
        }
        source.release();
        return SharedBytes{{stored.get(), static_cast<size_t>(result.byte_size())}, stored};
    }

    ThreadPool& pool_;
    const ProgressSink& progress_;
    std::vector<std::vector<float>> values_;  // by thread
    int64_t done_ = 0;
};

}  // namespace

Plan plan_copy(const ModelFile& file) {
    Plan plan = {file.metadata()};
    for (const StoredTensor& tensor : file.tensors()) plan.tensors.push_back({tensor, tensor.format, tensor.format});
    return plan;
}

Result<Plan> plan_types(const ModelFile& file, const TypeChoices& choices, const Importance* importance,
                        Requantize requantize) {
    if (file.tensors().empty()) return fail("the model has no tensors");
    Plan plan = plan_copy(file);
    SKIFF_ASSIGN(const auto types, choose_types(file.metadata(), file.tensors(), choices, importance != nullptr));
    for (size_t i = 0; i < types.size(); i++) {
        PlannedTensor& tensor = plan.tensors[i];
        if (is_quantized(tensor.format) && types[i].format != tensor.format) {
            if (requantize == Requantize::keep) continue;
            if (requantize == Requantize::refuse)
                return fail(
                    "tensor {} is {} already, and quantizing twice loses quality: start from a 16-bit file, "
                    "or give --allow-requantize",
                    printable(tensor.source.name), info(tensor.format).name);
        }
        tensor.format = types[i].format;
        tensor.wanted = types[i].wanted;
    }
    if (importance) SKIFF_TRY(attach_importance(plan, *importance));
    SKIFF_TRY(estimate_output_importance(plan, file));
    plan.metadata.set("general.quantization_version", quantization_version);
    if (choices.mix) plan.metadata.set("general.file_type", choices.mix->file_type);
    keep_file_type(plan);
    return plan;
}

Status check_importance(const Plan& plan, const Mix* mix) {
    for (const PlannedTensor& tensor : plan.tensors) {
        if (needs_importance(tensor.format, mix) && tensor.importance.empty() &&
            tensor.format != tensor.source.format && !is_vocabulary_table(tensor.source.name))
            return fail("{} needs the importance of {}: give --imatrix a file that has it, as 'skiff imatrix' makes",
                        info(tensor.format).name, printable(tensor.source.name));
    }
    return {};
}

std::vector<std::string> output_paths(const Plan& plan, const std::string& path, SplitLimits limits) {
    std::vector<StoredTensor> tensors;
    tensors.reserve(plan.tensors.size());
    for (const PlannedTensor& tensor : plan.tensors) tensors.push_back({tensor.result()});
    return gguf_paths(path, tensors, limits);
}

Status write_plan(const Plan& plan, const std::string& path, SplitLimits limits, int threads,
                  const ProgressSink& progress) {
    SKIFF_ASSIGN(const std::unique_ptr<ThreadPool> pool, ThreadPool::create(threads));
    TensorEncoder encoder(*pool, progress);
    std::vector<StoredTensor> tensors;
    tensors.reserve(plan.tensors.size());
    for (const PlannedTensor& tensor : plan.tensors)
        tensors.push_back({tensor.result(), [&] { return encoder.load(tensor); }});
    SKIFF_TRY(write_gguf(path, plan.metadata, tensors, limits));
    return {};
}

}  // namespace skiff::quantize
