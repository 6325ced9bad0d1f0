// Assembles a SPIR-V module with one function. Instructions may be added to its sections in any order.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <spirv/unified1/spirv.hpp>
#include <string_view>
#include <vector>

namespace skiff::spirv {

using Id = uint32_t;
using Words = std::vector<uint32_t>;

// In the order of the binary.
enum class Section { capabilities, extensions, imports, header, names, decorations, globals, variables, code };

// `before`, and then the text as a literal string.
Words with_text(Words before, std::string_view text);

class Module {
public:
    Id new_id() { return next_id_++; }
    void add(Section section, spv::Op op, const Words& operands);
    void require(spv::Capability capability, std::string_view extension = {});

    // Equal types, and equal constants, get the same id.
    Id type(spv::Op op, const Words& operands = {});
    Id constant(spv::Op op, Id type, const Words& operands = {});

    // An instruction with a result.
    Id value(spv::Op op, Id type, const Words& operands, Section section = Section::code);

    Words finish() const;

private:
    Id next_id_ = 1;
    std::array<Words, static_cast<int>(Section::code) + 1> sections_;
    std::vector<spv::Capability> capabilities_;
    std::map<Words, Id> declared_;
};

}  // namespace skiff::spirv
