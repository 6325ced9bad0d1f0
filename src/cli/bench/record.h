// The result of one case, and the forms in which it is printed.
#pragma once

#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench/sweep.h"
#include "cli/table.h"

namespace skiff::cli {

struct Spread {
    double mean = 0;
    double deviation = 0;  // of the sample; 0 for one value
};

struct Record {
    std::string model_name;
    ModelInfo model;
    std::string backend;
    std::string device;
    bool on_cpu = true;
    ContextOptions options;
    Case job;
    std::string time;  // UTC, in ISO 8601
    std::vector<int64_t> nanoseconds;
    double bandwidth = 0;                    // the device's, in bytes a second
    std::optional<double> generation_bytes;  // for a case that only generates
    int64_t peak_host_bytes = 0;
    std::optional<int64_t> peak_device_bytes;
    std::optional<double> logit_error;

    std::vector<double> tokens_per_second() const;  // of all sequences together
    std::optional<double> bandwidth_share() const;
};

Spread spread_of(const std::vector<double>& values);
std::string json_string(std::string_view text);

enum class OutputFormat { markdown, csv, json, json_lines };

Result<OutputFormat> parse_output_format(std::string_view text);

// Turns records into text one at a time, so that each shows as soon as it is known.
class RecordFormatter {
public:
    // Markdown has a column for each setting that differs from its default in any setup.
    RecordFormatter(OutputFormat format, const std::vector<Setup>& setups, const std::vector<Case>& cases);

    std::string add(const Record& record);
    std::string finish() const;

private:
    std::string markdown(const Record& record);

    OutputFormat format_;
    std::vector<size_t> settings_;  // which of the optional columns are shown
    size_t name_width_ = 0;
    std::vector<Column> columns_;
    bool started_ = false;
};

}  // namespace skiff::cli
