#include <map>

#include "base/strings.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model_source.h"
#include "cli/table.h"

namespace skiff::cli {
namespace {

std::string metadata_table(const Metadata& metadata, bool full) {
    std::vector<Row> rows;
    for (const auto& [key, value] : metadata.entries()) {
        rows.push_back({key, value.type_name(), full ? value.to_string(SIZE_MAX, SIZE_MAX) : value.to_string(5, 60)});
    }
    return markdown_table({{"key"}, {"type"}, {"value"}}, rows);
}

std::string tensor_table(const ModelFile& file) {
    std::vector<Row> rows;
    for (const StoredTensor& tensor : file.tensors()) {
        std::string shape;
        for (const int64_t size : tensor.shape) shape += fmt::format("{}{}", shape.empty() ? "" : " x ", size);
        rows.push_back({tensor.name, std::string(info(tensor.format).name), shape, format_bytes(tensor.byte_size())});
    }
    return markdown_table({{"tensor"}, {"type"}, {"shape"}, {"size", Column::right}}, rows);
}

std::string size_table(const ModelFile& file) {
    struct Share {
        size_t tensors = 0;
        ModelTotals totals;
    };
    std::map<Format, Share> shares;
    for (const StoredTensor& tensor : file.tensors()) {
        Share& share = shares[tensor.format];
        ++share.tensors;
        share.totals.parameters += tensor.elements();
        share.totals.bytes += tensor.byte_size();
    }

    std::vector<Row> rows;
    const auto add_row = [&rows](const std::string& name, const Share& share) {
        const auto [parameters, bytes] = share.totals;
        const double bits = parameters > 0 ? 8.0 * static_cast<double>(bytes) / static_cast<double>(parameters) : 0;
        rows.push_back({name, std::to_string(share.tensors), format_parameters(parameters), format_bytes(bytes),
                        fmt::format("{:.2f}", bits)});
    };
    for (const auto& [format, share] : shares) {
        add_row(fmt::format("{}{}", info(format).name, can_decode(format) ? "" : " (not supported)"), share);
    }
    add_row("total", {file.tensors().size(), totals_of(file)});
    return markdown_table({{"type"},
                           {"tensors", Column::right},
                           {"parameters", Column::right},
                           {"size", Column::right},
                           {"bits each", Column::right}},
                          rows);
}

class InspectCommand : public Command {
public:
    void declare(Flags& flags) override {
        flags.positional("MODEL", "The same as -m", [this](const std::string& path) -> Status {
            if (!source_.path.empty()) return fail("give only one model");
            source_.path = path;
            return {};
        });
        flags.toggle("--full", "Show long strings and arrays whole", full_);
        flags.toggle("--no-tensors", "Leave out the list of tensors", list_tensors_, false);
        source_.declare(flags);
        flags.set_footer("Shapes have the slowest axis first, as in NumPy; GGUF stores them in the reverse order.");
    }

    Status run() override {
        SKIFF_ASSIGN(const ModelFile file, source_.open());
        SKIFF_TRY(print(metadata_table(file.metadata(), full_)));
        if (list_tensors_ && !file.tensors().empty()) SKIFF_TRY(print("\n" + tensor_table(file)));
        return print("\n" + size_table(file));
    }

private:
    ModelSource source_;
    bool full_ = false;
    bool list_tensors_ = true;
};

}  // namespace

std::unique_ptr<Command> make_inspect_command() { return std::make_unique<InspectCommand>(); }

}  // namespace skiff::cli
