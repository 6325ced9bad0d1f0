#include "cli/table.h"

#include <algorithm>

#include "cli/console.h"

namespace skiff::cli {
namespace {

constexpr size_t max_padded_width = 80;  // one huge cell must not widen every row

std::string escaped(const std::string& cell) {
    std::string text;
    for (const char byte : printable(cell)) text.append(byte == '|' ? "\\" : "").push_back(byte);
    return text;
}

size_t characters(const std::string& text) {
    return std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
}

size_t width_of(const Column& column) { return std::max({column.width, characters(column.title), size_t{3}}); }

}  // namespace

std::string markdown_header(std::span<const Column> columns) {
    Row titles;
    Row rules;
    for (const Column& column : columns) {
        titles.push_back(column.title);
        rules.push_back(std::string(width_of(column) - 1, '-') + (column.alignment == Column::right ? ':' : '-'));
    }
    return markdown_row(columns, titles) + markdown_row(columns, rules);
}

std::string markdown_row(std::span<const Column> columns, const Row& row) {
    SKIFF_ASSERT(row.size() == columns.size());
    std::string line = "|";
    for (size_t i = 0; i < row.size(); ++i) {
        const std::string cell = escaped(row[i]);
        const std::string padding(width_of(columns[i]) - std::min(width_of(columns[i]), characters(cell)), ' ');
        line += " " + (columns[i].alignment == Column::right ? padding + cell : cell + padding) + " |";
    }
    return line + "\n";
}

std::string markdown_table(std::vector<Column> columns, std::span<const Row> rows) {
    for (const Row& row : rows) fit_columns(columns, row);
    std::string text = markdown_header(columns);
    for (const Row& row : rows) text += markdown_row(columns, row);
    return text;
}

void fit_columns(std::span<Column> columns, const Row& row) {
    for (size_t i = 0; i < columns.size(); ++i) {
        columns[i].width = std::max(columns[i].width, std::min(characters(escaped(row[i])), max_padded_width));
    }
}

}  // namespace skiff::cli
