// Prints a program without matrix tiles as OpenCL C 1.2.
#pragma once

#include <string>

#include "kernels/program.h"

namespace skiff {

struct OpenClFeatures {
    // Standard OpenCL cannot fix a subgroup's size, so subgroups of more than one need a vendor's means.
    enum Vendor { standard, intel, nvidia } vendor = standard;
    bool exact_division = false;  // it is built with -cl-fp32-correctly-rounded-divide-sqrt
};

constexpr const char* opencl_entry = "skiff";

// The kernel has two parameters for each buffer: the memory object, and an offset in bytes as a ulong.
std::string print_opencl(const kl::Program& program, const OpenClFeatures& features);

}  // namespace skiff
