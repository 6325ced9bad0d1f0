#pragma once

#include <span>
#include <string>
#include <vector>

namespace skiff::cli {

struct Column {
    enum Alignment { left, right };

    std::string title;
    Alignment alignment = left;
    size_t width = 0;  // a least width; longer cells overflow it
};

using Row = std::vector<std::string>;

// Markdown, padded to read well as plain text. Cells are made printable().
std::string markdown_header(std::span<const Column> columns);
std::string markdown_row(std::span<const Column> columns, const Row& row);
std::string markdown_table(std::vector<Column> columns, std::span<const Row> rows);

// Widens the columns to hold the row.
void fit_columns(std::span<Column> columns, const Row& row);

}  // namespace skiff::cli
