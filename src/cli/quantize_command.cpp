// quantize, convert and split, which all write a model again.
#include <algorithm>
#include <filesystem>

#include "base/log.h"
#include "cli/command.h"
#include "cli/model_source.h"
#include "cli/rewrite/output.h"
#include "engine/store_vocabulary.h"
#include "quantize/encoder.h"

namespace skiff::cli {
namespace {

using quantize::Plan;
using quantize::Requantize;

constexpr int max_threads = 1024;

Result<Format> parse_tensor_type(std::string_view text) {
    const FormatInfo* named = find_format(text);
    if (named && quantize::has_encoder(named->format)) return named->format;
    std::string known;
    for (const FormatInfo& entry : all_formats())
        if (quantize::has_encoder(entry.format)) known.append(known.empty() ? "" : ", ").append(entry.name);
    return fail("'{}' is not one of {}", text, known);
}

Flag::Setter tensor_type_into(std::optional<Format>& target) {
    return [&target](const std::string& text) -> Status {
        SKIFF_ASSIGN(target, parse_tensor_type(text));
        return {};
    };
}

// Of a folder, where it is the last block.
Status leave_out_head(Plan& plan, bool asked) {
    SKIFF_ASSIGN(const std::string family, plan.metadata.get_string("general.architecture"));
    const std::string blocks_key = family + ".block_count", heads_key = family + ".nextn_predict_layers";
    // GGUF has no names for some weights of DeepSeek V4's head, so llama.cpp would refuse the file.
    if (!plan.metadata.contains(heads_key) || (!asked && family != "deepseek4")) return {};
    if (!asked) log_message(LogLevel::warning, "the prediction head is left out: to use it, give the folder to -md");
    SKIFF_ASSIGN(const int64_t blocks, plan.metadata.get_int(blocks_key));
    const std::string head = fmt::format("blk.{}.", blocks - 1);
    std::erase_if(plan.tensors, [&](const auto& tensor) { return tensor.source.name.starts_with(head); });
    plan.metadata.set(blocks_key, static_cast<uint32_t>(blocks - 1));
    plan.metadata.set(heads_key, uint32_t{0});
    for (const char* key : {".attention.recurrent_layers", ".attention.compress_ratios"})
        if (const auto each = plan.metadata.get_ints(family + key); each && std::ssize(*each) == blocks)
            plan.metadata.set(family + key, std::vector<uint32_t>(each->begin(), each->end() - 1));
    return {};
}

class RewriteCommand : public Command {
protected:
    void declare_arguments(Flags& flags, std::string_view names, std::string_view help) {
        flags.positional(names, help, [this](const std::string& word) {
            arguments_.push_back(word);
            return Status();
        });
    }

    std::vector<std::string> arguments_;
    RewriteOutput output_;
};

class TypesCommand : public RewriteCommand {
protected:
    void declare_types(Flags& flags) {
        flags.integer("-t, --threads", "CPU threads; 0 picks by the cores", output_.threads, 0, max_threads);
        flags.group("Types");
        flags.text("--imatrix", "FILE", "How much each column matters, from 'skiff imatrix' or llama-imatrix",
                   importance_path_);
        flags.value("--tensor-type", "REGEX=TYPE", "The type of the tensors whose names match; may be repeated",
                    [this](const std::string& text) -> Status {
                        const size_t equals = text.rfind('=');
                        if (equals == std::string::npos || equals == 0)
                            return fail("'{}' is not like attn_v=q8_0", text);
                        SKIFF_ASSIGN(const Format format, parse_tensor_type(text.substr(equals + 1)));
                        choices_.overrides.push_back({text.substr(0, equals), format});
                        return {};
                    });
        flags.value("--output-tensor-type", "TYPE", "The type of the output matrix", tensor_type_into(choices_.output));
        flags.value("--token-embedding-type", "TYPE", "The type of the token embeddings",
                    tensor_type_into(choices_.embedding));
        flags.toggle("--leave-output-tensor", "Keep output.weight as it is", choices_.leave_output);
        flags.toggle("--pure", "Give every matrix the mix's main type", choices_.pure);

        std::string footer = "Types, from the largest:";
        int count = 0;
        for (const quantize::Mix& mix : quantize::all_mixes())
            footer.append(count++ % 12 == 0 ? "\n  " : " ").append(mix.name);
        flags.set_footer(footer);
    }

    Status write(const ModelFile& file, const std::string& input, const std::string& output, Requantize requantize) {
        std::vector<std::string> inputs = files_of(file, input);
        std::optional<quantize::Importance> importance;
        if (importance_path_) {
            SKIFF_ASSIGN(importance, quantize::read_importance(*importance_path_));
            inputs.push_back(*importance_path_);
        }
        SKIFF_ASSIGN(Plan plan, quantize::plan_types(file, choices_, importance ? &*importance : nullptr, requantize));
        if (file.folder()) SKIFF_TRY(leave_out_head(plan, without_head_));
        if (!output_.dry_run) SKIFF_TRY(quantize::check_importance(plan, choices_.mix));
        if (file.folder()) SKIFF_TRY(store_vocabulary(file, plan.metadata));
        return output_.write(plan, output, inputs);
    }

    quantize::TypeChoices choices_;
    bool without_head_ = false;

private:
    std::optional<std::string> importance_path_;
};

class QuantizeCommand : public TypesCommand {
public:
    void declare(Flags& flags) override {
        declare_arguments(flags, "IN OUT TYPE",
                          "A GGUF file or a Hugging Face folder, the file to write, and its type");
        declare_types(flags);
        flags.toggle("--allow-requantize", "Accept tensors that are quantized already", requantize_);
        output_.declare(flags);
        flags.toggle("--keep-split", "Write parts that hold the same tensors as the input's", keep_split_);
    }

    Status run() override {
        if (arguments_.size() == 2 && output_.dry_run) arguments_.insert(arguments_.begin() + 1, "the result");
        if (arguments_.size() == 4) {  // as in llama-quantize
            SKIFF_ASSIGN(output_.threads, parse_integer(arguments_[3], 0, max_threads));
        } else if (arguments_.size() != 3) {
            return fail("give IN, OUT and TYPE, as in 'skiff quantize model.gguf small.gguf Q4_K_M'");
        }
        SKIFF_ASSIGN(choices_.mix, quantize::find_mix(arguments_[2]));
        SKIFF_ASSIGN(const ModelFile file, ModelFile::open(arguments_[0]));
        if (keep_split_) SKIFF_TRY(copy_parts(file));
        return write(file, arguments_[0], arguments_[1], requantize_ ? Requantize::allow : Requantize::refuse);
    }

private:
    Status copy_parts(const ModelFile& file) {
        if (output_.limits.max_tensors > 0 || output_.limits.max_bytes > 0)
            return fail("--keep-split follows the input's parts, so it takes no limit");
        for (const std::string& path : parts_of(file, arguments_[0])) {
            SKIFF_ASSIGN(const ModelFile part, ModelFile::open_gguf(path));
            part_tensors_.push_back(std::ssize(part.tensors()));
        }
        output_.limits.part_tensors = part_tensors_;
        return {};
    }

    bool requantize_ = false, keep_split_ = false;
    std::vector<int64_t> part_tensors_;
};

class ConvertCommand : public TypesCommand {
public:
    void declare(Flags& flags) override {
        declare_arguments(flags, "SOURCE OUT", "A Hugging Face folder or OWNER/NAME, and the file to write");
        flags.value("--outtype, --type", "TYPE", "One of the types below (default: as the weights are)",
                    [this](const std::string& text) -> Status {
                        SKIFF_ASSIGN(choices_.mix, quantize::find_mix(text));
                        return {};
                    });
        flags.text("-hft, --hf-token", "TOKEN", "The access token (default: $HF_TOKEN)", source_.token);
        flags.toggle("--offline", "Use only what is already downloaded", source_.offline);
        flags.toggle("--no-mtp", "Leave out the prediction head", without_head_);
        declare_types(flags);
        output_.declare(flags);
    }

    Status run() override {
        if (arguments_.size() != 2) return fail("give SOURCE and OUT, as in 'skiff convert OWNER/NAME model.gguf'");
        const std::string& name = arguments_[0];
        (is_repository(name) ? source_.repository : source_.path) = name;
        SKIFF_ASSIGN(const ModelFile file, source_.open());
        if (!file.folder()) return fail("{} is GGUF already: use 'skiff quantize'", name);
        return write(file, *file.folder(), arguments_[1], Requantize::keep);
    }

private:
    // A slip in a path should not become a request to the hub.
    static bool is_repository(const std::string& name) {
        std::error_code ignored;
        const bool local = name.starts_with('/') || name.starts_with('.') || name.ends_with('/');
        return !local && std::ranges::count(name, '/') == 1 && !std::filesystem::exists(name, ignored);
    }

    ModelSource source_;
};

class SplitCommand : public RewriteCommand {
public:
    void declare(Flags& flags) override {
        declare_arguments(flags, "IN OUT", "A GGUF file or any of its parts, and the name to write");
        flags.toggle("--merge", "Write one file", merge_);
        flags.ignore("--split");
        output_.declare(flags);
        flags.set_footer("The parts of OUT.gguf are OUT-00001-of-0000N.gguf and so on, by default of 128 tensors.");
    }

    Status run() override {
        if (arguments_.size() != 2) return fail("give IN and OUT, as in 'skiff split model.gguf parts.gguf'");
        const bool limited = output_.limits.max_tensors > 0 || output_.limits.max_bytes > 0;
        if (merge_ && limited) return fail("--merge writes one file, so it takes no limit");
        if (!merge_ && !limited) output_.limits.max_tensors = 128;
        SKIFF_ASSIGN(const ModelFile file, ModelFile::open(arguments_[0]));
        if (file.folder())
            return fail("{} is a folder: use 'skiff convert', which takes the same limits", arguments_[0]);
        output_.threads = 1;
        return output_.write(quantize::plan_copy(file), arguments_[1], files_of(file, arguments_[0]));
    }

private:
    bool merge_ = false;
};

}  // namespace

std::unique_ptr<Command> make_convert_command() { return std::make_unique<ConvertCommand>(); }
std::unique_ptr<Command> make_quantize_command() { return std::make_unique<QuantizeCommand>(); }
std::unique_ptr<Command> make_split_command() { return std::make_unique<SplitCommand>(); }

}  // namespace skiff::cli
