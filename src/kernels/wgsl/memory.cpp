#include "kernels/wgsl/memory.h"

#include <algorithm>
#include <bit>

#include "base/result.h"

namespace skiff::wgsl {
namespace {

using namespace kl;

std::string name_of(Opcode access, int memory) {
    return fmt::format("{}_{}",
                       access == Opcode::load     ? "load"
                       : access == Opcode::load4  ? "load4"
                       : access == Opcode::store  ? "store"
                       : access == Opcode::store4 ? "store4"
                                                  : "store_half",
                       memory);
}

// `body` finds the word's position in `at`, and changes it as it needs.
std::string function(Opcode access, int memory, const std::string& body) {
    const bool is_half = access == Opcode::store_half;
    return fmt::format("fn {}(position: u32{} {{\n    var at = {};\n{}}}\n", name_of(access, memory),
                       access == Opcode::load     ? ") -> u32"
                       : access == Opcode::load4  ? ") -> vec4u"
                       : access == Opcode::store4 ? ", value: vec4u)"
                       : is_half                  ? ", value: u32, high: u32)"
                                                  : ", value: u32)",
                       is_half ? "(position >> 1u) | (high << 31u)" : "position", body);
}

}  // namespace

SharedMemories::SharedMemories(const Program& program, const WgslLayout& layout, const WgslFeatures& features)
    : program_(program), layout_(layout), features_(features), accesses_(program.memories.size()) {
    int count = 0;
    for (const Memory& memory : program.memories) operand_.push_back(is_wgsl_operand(memory) ? count++ : -1);
    SKIFF_ASSERT(count == std::ssize(layout.operands));
}

std::string SharedMemories::function_for(Opcode access, int memory) {
    accesses_[memory].insert(access);
    return name_of(access, memory);
}

bool SharedMemories::is_read_only(int memory) const {
    return operand_[memory] >= 0 && std::ranges::none_of(layout_.operands[operand_[memory]].bindings, [&](int binding) {
               return layout_.bindings[binding].kind == WgslBinding::write;
           });
}

SharedMemories::Element SharedMemories::element_for(const std::set<Opcode>& accesses) const {
    if (accesses.contains(Opcode::store_half)) return Element::atomic;
    const bool is_wide = accesses.contains(Opcode::load4) || accesses.contains(Opcode::store4);
    return is_wide && (features_.stores_components || !accesses.contains(Opcode::store)) ? Element::vector
                                                                                         : Element::word;
}

std::string SharedMemories::word_of(const std::string& array, Element element, int after) {
    if (element == Element::vector) return array + "[at >> 2u][at & 3u]";
    return after == 0 ? array + "[at]" : fmt::format("{}[at + {}u]", array, after);
}

std::string SharedMemories::loaded(Opcode access, const std::string& array, Element element) {
    const auto load = [&](int i) {
        const std::string word = word_of(array, element, i);
        return element == Element::atomic ? "atomicLoad(&" + word + ")" : word;
    };
    if (access == Opcode::load) return load(0);
    if (element == Element::vector) return array + "[at >> 2u]";
    return fmt::format("vec4u({}, {}, {}, {})", load(0), load(1), load(2), load(3));
}

std::string SharedMemories::statement(Opcode access, const std::string& array, Element element) {
    const auto word = [&](int i) { return word_of(array, element, i); };
    const auto store = [&](int i, const std::string& value) {
        return element == Element::atomic ? fmt::format("atomicStore(&{}, {});", word(i), value)
                                          : fmt::format("{} = {};", word(i), value);
    };
    switch (access) {
        case Opcode::load:
        case Opcode::load4: return fmt::format("return {};", loaded(access, array, element));
        case Opcode::store: return store(0, "value");
        case Opcode::store4:
            if (element == Element::vector) return fmt::format("{}[at >> 2u] = value;", array);
            return fmt::format("{} {} {} {}", store(0, "value.x"), store(1, "value.y"), store(2, "value.z"),
                               store(3, "value.w"));
        default:
            return fmt::format(
                "let shift = (position & 1u) * 16u; atomicAnd(&{0}, ~(0xffffu << shift)); "
                "atomicOr(&{0}, (value & 0xffffu) << shift);",
                word(0));
    }
}

std::string SharedMemories::operand_function(Opcode access, int memory, const std::vector<Element>& elements) const {
    const int index = operand_[memory];
    const auto& [bindings, has_offset] = layout_.operands[index];
    const auto in = [&](int binding) { return statement(access, fmt::format("b{}", binding), elements[binding]); };
    std::string body;
    if (has_offset) body = fmt::format("    at += b{}[{}][{}];\n", layout_.offsets_binding, index / 4, index % 4);
    if (bindings.size() == 1) return function(access, memory, body + "    " + in(bindings[0]) + "\n");

    body += fmt::format("    let piece = at >> {}u;\n    at &= {}u;\n", std::countr_zero(layout_.piece_words),
                        layout_.piece_words - 1);
    // With few pieces, a load reads the start of each other one. Branches would keep loads from overlapping, and
    // SwiftShader takes minutes to compile them.
    if (constexpr size_t few = 4; bindings.size() <= few && (access == Opcode::load || access == Opcode::load4)) {
        body += "    let within = at;\n";
        for (size_t piece = 0; piece < bindings.size(); piece++) {
            const std::string value = loaded(access, fmt::format("b{}", bindings[piece]), elements[bindings[piece]]);
            body += fmt::format("    at = select(0u, within, piece == {}u);\n", piece);
            body += piece == 0 ? fmt::format("    var value = {};\n", value)
                               : fmt::format("    value = select(value, {}, piece == {}u);\n", value, piece);
        }
        return function(access, memory, body + "    return value;\n");
    }
    body += "    switch piece {\n";
    for (size_t piece = 0; piece + 1 < bindings.size(); piece++)
        body += fmt::format("        case {}u: {{ {} }}\n", piece, in(bindings[piece]));
    return function(access, memory, body + fmt::format("        default: {{ {} }}\n    }}\n", in(bindings.back())));
}

std::string SharedMemories::declarations() const {
    const auto type_of = [](Element element) {
        return element == Element::word ? "u32" : element == Element::vector ? "vec4u" : "atomic<u32>";
    };
    std::vector<std::set<Opcode>> through_binding(layout_.bindings.size());
    for (size_t memory = 0; memory < accesses_.size(); memory++)
        if (operand_[memory] >= 0)
            for (const int binding : layout_.operands[operand_[memory]].bindings)
                through_binding[binding].insert(accesses_[memory].begin(), accesses_[memory].end());

    std::string text;
    std::vector<Element> elements;
    for (const auto& [kind, uniform_bytes] : layout_.bindings) {
        const size_t number = elements.size();
        elements.push_back(kind == WgslBinding::uniform ? Element::vector : element_for(through_binding[number]));
        text += fmt::format("@group(0) @binding({}) ", number);
        if (kind == WgslBinding::uniform)
            text += fmt::format("var<uniform> b{}: array<vec4u, {}>;\n", number, uniform_bytes / 16);
        else
            text += fmt::format("var<storage, {}> b{}: array<{}>;\n", kind == WgslBinding::read ? "read" : "read_write",
                                number, type_of(elements.back()));
    }
    for (int memory = 0; memory < std::ssize(accesses_); memory++) {
        if (operand_[memory] >= 0) {
            for (const Opcode access : accesses_[memory]) text += operand_function(access, memory, elements);
        } else if (!accesses_[memory].empty()) {
            const Element element = element_for(accesses_[memory]);
            const std::string array = fmt::format("m{}", memory);
            const int size = program_.memories[memory].size;
            text += fmt::format("var<workgroup> {}: array<{}, {}>;\n", array, type_of(element),
                                element == Element::vector ? (size + 3) / 4 : size);
            for (const Opcode access : accesses_[memory])
                text += function(access, memory, "    " + statement(access, array, element) + "\n");
        }
    }
    return text;
}

}  // namespace skiff::wgsl
