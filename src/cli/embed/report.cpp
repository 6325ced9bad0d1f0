#include "cli/embed/report.h"

#include <algorithm>
#include <cmath>

#include "cli/console.h"

namespace skiff::cli {
namespace {

using Embedded = EmbeddingReport::Row;

std::string join(std::span<const float> values, std::string_view separator, int width, int decimals) {
    std::string text;
    for (const float value : values)
        text += fmt::format("{}{:{}.{}f}", text.empty() ? "" : separator, value, width, decimals);
    return text;
}

std::string in_full(const EmbeddingReport& report, const Embedded& row, std::string_view separator) {
    return join(row.values, separator, 1, report.whole_numbers ? 0 : 7);
}

float cosine(std::span<const float> a, std::span<const float> b) {
    double product = 0, a_squared = 0, b_squared = 0;
    for (size_t i = 0; i < a.size(); i++) {
        product += double{a[i]} * b[i];
        a_squared += double{a[i]} * a[i];
        b_squared += double{b[i]} * b[i];
    }
    return product == 0 ? 0 : static_cast<float>(product / std::sqrt(a_squared * b_squared));
}

std::string similarities(const EmbeddingReport& report, const Embedded& row, std::string_view separator) {
    std::vector<float> values(report.rows.size());
    std::ranges::transform(report.rows, values.begin(),
                           [&](const Embedded& other) { return cosine(row.values, other.values); });
    return join(values, separator, 6, 2);
}

template <class Describe>
Status print_rows(const EmbeddingReport& report, std::string_view before, std::string_view between,
                  std::string_view after, Describe describe) {
    for (const Embedded& row : report.rows) {
        SKIFF_TRY(print(std::string(before) + describe(row)));
        before = between;
    }
    return print(after);
}

Status print_json(const EmbeddingReport& report, bool with_similarity) {
    SKIFF_TRY(
        print_rows(report, "{\n  \"object\": \"list\",\n  \"data\": [\n", ",\n", "\n  ]", [&](const Embedded& row) {
            return fmt::format(R"(    {{"object": "embedding", "index": {}, "embedding": [{}]}})", row.index,
                               in_full(report, row, ","));
        }));
    if (with_similarity && report.rows.size() > 1) {
        SKIFF_TRY(print_rows(report, ",\n  \"cosineSimilarity\": [\n", ",\n", "\n  ]", [&](const Embedded& row) {
            return fmt::format("    [{}]", similarities(report, row, ", "));
        }));
    }
    return print("\n}\n");
}

std::string describe_scores(const EmbeddingReport& report, const Embedded& row) {
    std::string text;
    for (size_t i = 0; i < row.values.size(); i++) {
        const std::string label = i < report.labels.size() ? printable(report.labels[i]) : std::to_string(i);
        text += fmt::format("rerank score {}: {:8.3f}{}\n", row.index, row.values[i],
                            row.values.size() > 1 ? " [" + label + "]" : "");
    }
    return text;
}

std::string describe_embedding(const EmbeddingReport& report, const Embedded& row) {
    constexpr size_t shown_of_many = 16;
    const size_t shown = report.rows.size() > 1 ? std::min(shown_of_many, row.values.size()) : row.values.size();
    const bool whole = report.whole_numbers;
    return fmt::format("embedding {}: {}{}\n", row.index,
                       join(row.values.first(shown), " ", whole ? 6 : 9, whole ? 0 : 6),
                       shown < row.values.size() ? " ..." : "");
}

Status print_readable(const EmbeddingReport& report) {
    const auto describe = report.pooling == Pooling::rank ? describe_scores : describe_embedding;
    SKIFF_TRY(print_rows(report, "", "", "", [&](const Embedded& row) { return describe(report, row); }));
    if (report.rows.size() < 2 || report.pooling == Pooling::rank || report.pooling == Pooling::none) return {};
    return print_rows(report, "\ncosine similarity matrix:\n\n", "\n", "\n", [&](const Embedded& row) {
        return fmt::format("{}  {:.30}", similarities(report, row, " "), printable(row.text));
    });
}

}  // namespace

Status print_report(const EmbeddingReport& report, EmbeddingFormat format) {
    switch (format) {
        case EmbeddingFormat::array:
            return print_rows(report, "[[", "],[", "]]\n",
                              [&](const Embedded& row) { return in_full(report, row, ","); });
        case EmbeddingFormat::raw:
            return print_rows(report, "", "\n", "\n", [&](const Embedded& row) { return in_full(report, row, " "); });
        case EmbeddingFormat::readable: return print_readable(report);
        default: return print_json(report, format == EmbeddingFormat::json_with_similarity);
    }
}

}  // namespace skiff::cli
