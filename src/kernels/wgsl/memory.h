// How a WGSL kernel declares and reaches the memory that invocations share.
#pragma once

#include <set>

#include "kernels/print_wgsl.h"

namespace skiff::wgsl {

// Such memory holds u32, and is reached through functions: for the memory with the number 3, load_3(at), load4_3(at),
// store_3(at, word), store4_3(at, words) and store_half_3(at, bits, high word of at).
class SharedMemories {
public:
    SharedMemories(const kl::Program& program, const WgslLayout& layout, const WgslFeatures& features);

    // The function for a load or a store, which declarations() will then have.
    std::string function_for(kl::Opcode access, int memory);
    // Whether a compiler can tell that invocations which load the same position get the same word.
    bool is_read_only(int memory) const;
    std::string declarations() const;

private:
    // What an array is declared to hold.
    enum class Element { word, vector, atomic };

    Element element_for(const std::set<kl::Opcode>& accesses) const;
    std::string operand_function(kl::Opcode access, int memory, const std::vector<Element>& elements) const;
    // These three work at the position `at`.
    static std::string word_of(const std::string& array, Element element, int after);
    static std::string loaded(kl::Opcode access, const std::string& array, Element element);
    static std::string statement(kl::Opcode access, const std::string& array, Element element);

    const kl::Program& program_;
    const WgslLayout& layout_;
    const WgslFeatures& features_;
    std::vector<int> operand_;                    // by memory, or -1
    std::vector<std::set<kl::Opcode>> accesses_;  // by memory
};

}  // namespace skiff::wgsl
