#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <map>
#include <set>

#include "base/strings.h"
#include "base/text_file.h"
#include "check/case_file.h"
#include "check/sweep_builder.h"
#include "quantize/encoder.h"

namespace skiff::checks {
namespace {

// An encoder may be this much worse than the table's, whose figures are rounded.
constexpr double encoder_slack = 1.001;

// One column of round-trip errors, by the type's name.
using TableColumn = std::map<std::string, double>;

Result<TableColumn> read_encoder_errors(const std::string& path, std::string_view title) {
    if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return TableColumn();
    SKIFF_ASSIGN(const std::string text, read_text_file(path));
    const auto lines = split(text, '\n');
    const auto header = split(lines[0], '\t');
    const size_t column = std::ranges::find(header, title) - header.begin();
    if (column == header.size()) return fail("{} has no {} column", path, title);
    TableColumn errors;
    for (size_t line = 1; line < lines.size(); line++) {
        if (lines[line].empty()) continue;
        const auto fields = split(lines[line], '\t');
        const std::string_view field = column < fields.size() ? fields[column] : "";
        double error = NAN;
        if (std::from_chars(field.begin(), field.end(), error).ptr != field.end() || !std::isfinite(error))
            return fail("line {} of {} has no number for {}", line + 1, path, title);
        errors[std::string(fields[0])] = error;
    }
    return errors;
}

// With importance, the error is weighted by it.
struct EncoderTrial {
    std::string name;
    std::vector<float> importance;
    TableColumn errors;
};

Result<std::vector<EncoderTrial>> read_trials(const ModelFile& file, int64_t columns, const std::string& table_path) {
    std::vector<EncoderTrial> trials = {{"encode"}};
    SKIFF_ASSIGN(trials[0].errors, read_encoder_errors(table_path, "rmse"));
    if (!file.find("importance")) return trials;
    SKIFF_ASSIGN(FileTensor importance, read_floats(file, "importance", {columns}));
    if (!std::ranges::all_of(importance.values, [](float value) { return std::isfinite(value) && value >= 0; }))
        return fail("the importance is negative or not finite");
    SKIFF_ASSIGN(TableColumn errors, read_encoder_errors(table_path, "weighted_rmse_importance"));
    trials.push_back({"encode/importance", std::move(importance.values), std::move(errors)});
    return trials;
}

// Both errors are relative to the source's size, like every other in a report.
Outcome check_encoder(Format format, const FileTensor& source, std::span<const float> importance, double table_rmse) {
    std::vector<float> restored(source.values.size());
    std::vector<std::byte> stored(stored_bytes(format, std::ssize(restored)));
    quantize::encode_rows(format, source.values, source.shape[1], importance, stored.data());
    decode(format, stored.data(), restored);
    double errors = 0, squares = 0, total_weight = 0;
    for (size_t i = 0; i < restored.size(); i++) {
        const double value = source.values[i], weight = importance.empty() ? 1 : importance[i % importance.size()];
        errors += weight * (restored[i] - value) * (restored[i] - value);
        squares += weight * value * value;
        total_weight += weight;
    }
    const double rmse = std::sqrt(errors / total_weight), size = std::sqrt(squares / total_weight);
    Outcome outcome = Outcome::measured(rmse / size, table_rmse / size * encoder_slack);
    outcome.note = fmt::format("{:.3f} of the table's error", rmse / table_rmse);
    return outcome;
}

Problem gather_problem(const FileTensor& packed, const FileTensor& decoded, Use use) {
    const int64_t rows = packed.shape[0];
    Problem problem = token_problem(rows, f32_tolerance);
    const Value table = problem.constant(packed.format, {rows, packed.shape[1]}, packed.stored, use);
    const Value indices = problem.step_input(Format::i32, {Symbol::tokens});
    problem.graph.add_output(problem.graph.gather(table, indices));
    std::vector<int32_t> all(rows);
    for (int32_t row = 0; row < rows; row++) all[row] = row;
    problem.add_launch({static_cast<int32_t>(rows)});
    problem.feed(indices, std::move(all));
    problem.launches[0].expected = {decoded.values};
    return problem;
}

// The evaluator decodes the weights as Skiff does, which the decoding case holds to the file.
Problem product_problem(const FileTensor& packed, int32_t tokens) {
    constexpr int32_t launched_tokens = 40;  // in all, so that no verdict rests on a few products
    const int64_t width = packed.shape[1];
    Problem problem = token_problem(tokens, tolerance_for(packed.format));
    const Value x = problem.step_input(Format::f32, {Symbol::tokens, width});
    const Value weight = problem.constant(packed.format, {packed.shape[0], width}, packed.stored, Use::matrix);
    problem.graph.add_output(problem.graph.matmul(x, weight));
    Random random("product");
    for (int32_t done = 0; done < launched_tokens; done += tokens) {
        problem.add_launch({tokens});
        problem.feed(x, random.uniform(tokens * width, -1, 1));
    }
    return problem;
}

Status add_decoding_cases(std::vector<Case>& cases, const ModelFile& file, const std::string& name, Format format) {
    SKIFF_ASSIGN(const FileTensor packed, read_tensor(file, name + ".packed", {any_size, any_size}));
    if (packed.format != format) return fail("tensor {}.packed is {}", name, info(packed.format).name);
    SKIFF_ASSIGN(const FileTensor decoded, read_floats(file, name + ".decoded", packed.shape));
    Outcome decoding = Outcome::measured(relative_error(packed.values, decoded.values), 0);
    cases.push_back({name + "/decode", [decoding = std::move(decoding)](Device&) { return decoding; }});
    cases.push_back(device_case(name + "/gather/table", gather_problem(packed, decoded, Use::table), Rows::checked));
    cases.push_back(device_case(name + "/gather/matrix", gather_problem(packed, decoded, Use::matrix), Rows::checked));
    for (const int32_t tokens : {4, 40})
        cases.push_back(
            device_case(fmt::format("{}/matmul/t{}", name, tokens), product_problem(packed, tokens), Rows::ignored));
    return {};
}

Result<Case> encoding_case(const std::string& name, Format format, const FileTensor& source,
                           const EncoderTrial& trial) {
    const std::string label = fmt::format("{}/{}", name, trial.name);
    const auto error = trial.errors.find(name);
    if (error == trial.errors.end())
        return unsupported_case(label, "no table beside the file gives the error to match");
    if (source.shape[1] % info(format).block_elements != 0)
        return fail("the source's rows are not whole {} blocks", name);
    return Case{label, [=, importance = trial.importance, rmse = error->second](Device&) {
                    return check_encoder(format, source, importance, rmse);
                }};
}

}  // namespace

Result<std::vector<Case>> read_format_cases(const ModelFile& file, const std::string& table_path) {
    SKIFF_ASSIGN(const auto names, file.metadata().get_strings("types"));
    SKIFF_ASSIGN(const FileTensor source, read_floats(file, "source", {any_size, any_size}));
    if (!std::ranges::all_of(source.values, [](float value) { return std::isfinite(value); }))
        return fail("the source is not finite");
    SKIFF_ASSIGN(const std::vector<EncoderTrial> trials, read_trials(file, source.shape[1], table_path));
    std::vector<Case> cases;
    std::set<std::string_view> seen;
    for (const std::string& name : names) {
        if (!seen.insert(name).second) return fail("type {} is listed twice", name);
        const FormatInfo* format = find_format(name);
        if (!format || !can_decode(format->format)) {
            cases.push_back(unsupported_case(name, fmt::format("no {} yet", name)));
            continue;
        }
        SKIFF_TRY(add_decoding_cases(cases, file, name, format->format));
        for (const EncoderTrial& trial : trials) {
            SKIFF_ASSIGN(Case encoding, encoding_case(name, format->format, source, trial));
            cases.push_back(std::move(encoding));
        }
    }
    return cases;
}

}  // namespace skiff::checks
