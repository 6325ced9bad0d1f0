// Hand-written kernels have byte pointers, which the kernel language lacks. So here accessors run on source text.
#include <deque>

#include "formats/blocks.h"
#include "kernels/print_cuda.h"

namespace skiff {
namespace {

// Accessors pass their values by copy, so a Text only points into this.
thread_local std::deque<std::string> expressions;

struct Text {
    std::string_view source;

    explicit Text(std::string expression) : source(expressions.emplace_back(std::move(expression))) {}
    Text(uint32_t value) : Text(fmt::format("{}u", value)) {}
    Text(float value) : Text(fmt::format("{:a}f", value)) {}
};

Text infix(Text a, std::string_view sign, Text b) { return Text(fmt::format("({} {} {})", a.source, sign, b.source)); }

Text operator+(Text a, Text b) { return infix(a, "+", b); }
Text operator-(Text a, Text b) { return infix(a, "-", b); }
Text operator*(Text a, Text b) { return infix(a, "*", b); }
Text operator/(Text a, Text b) { return infix(a, "/", b); }
Text operator%(Text a, Text b) { return infix(a, "%", b); }
Text operator&(Text a, Text b) { return infix(a, "&", b); }
Text operator|(Text a, Text b) { return infix(a, "|", b); }
Text operator^(Text a, Text b) { return infix(a, "^", b); }
Text operator<(Text a, Text b) { return infix(a, "<", b); }
Text operator<<(Text a, Text b) { return infix(a, "<<", b); }
Text operator>>(Text a, Text b) { return infix(a, ">>", b); }
Text operator-(Text a) { return Text(fmt::format("-{}", a.source)); }

struct TextBlock {
    using U32 = Text;
    using I32 = Text;
    using F32 = Text;
    using Place = Text;

    static Text u8(Text at) { return Text(fmt::format("unsigned(block[{}])", at.source)); }
    static Text u16(Text at) { return Text(fmt::format("unsigned(*(const unsigned short*)(block + {}))", at.source)); }
    static Text i8(Text at) { return Text(fmt::format("int((signed char)block[{}])", at.source)); }
    static Text f16(Text at) { return from_f16_bits(u16(at)); }
    static Text u32(Text at) { return Text(fmt::format("block_u32(block + {})", at.source)); }
    static Text select(Text condition, Text a, Text b) {
        return Text(fmt::format("({} ? {} : {})", condition.source, a.source, b.source));
    }
    static Text as_signed(Text value) { return Text(fmt::format("int({})", value.source)); }
    static Text from_bits(Text bits) { return Text(fmt::format("__uint_as_float({})", bits.source)); }
    static Text from_f16_bits(Text bits) { return Text(fmt::format("from_f16_bits({})", bits.source)); }
};

constexpr std::string_view half_reader = R"(static __device__ __forceinline__ float from_f16_bits(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
)";

// Blocks of an odd size start at any address.
std::string word_reader(const BlockTraits& traits) {
    return fmt::format(
        "static __device__ __forceinline__ unsigned block_u32(const unsigned char* at) {{\n    return {};\n}}\n",
        traits.block_bytes % 2 == 0 ? "((const unsigned short*)at)[0] | unsigned(((const unsigned short*)at)[1]) << 16"
                                    : "at[0] | at[1] << 8 | at[2] << 16 | unsigned(at[3]) << 24");
}

std::string function(std::string_view head, std::string_view parameter, Text result) {
    return fmt::format("static __device__ __forceinline__ {}(const unsigned char* block{}) {{\n    return {};\n}}\n",
                       head, parameter, result.source);
}

template <class Accessor>
std::string print_accessor() {
    constexpr BlockTraits traits = Accessor::traits;
    const TextBlock block;
    Text block_minimum("0"), group_scale("1"), group_minimum("1");
    if constexpr (traits.has_minimum) block_minimum = Accessor::block_minimum(block);
    if constexpr (traits.group_scale_bits > 0) group_scale = Accessor::group_scale(block, Text("group"));
    if constexpr (traits.group_minimum_bits > 0) group_minimum = Accessor::group_minimum(block, Text("group"));
    std::string codes;
    if constexpr (traits.has_grid) {
        codes = function("unsigned grid_index", ", unsigned quad", Accessor::index(block, Text("quad"))) +
                function("unsigned grid_signs", ", unsigned quad", Accessor::signs(block, Text("quad")));
    } else {
        codes = function("unsigned block_codes", ", unsigned quad", Accessor::codes(block, Text("quad")));
    }
    return std::string(half_reader) + word_reader(traits) + codes +
           function("float block_scale", "", Accessor::block_scale(block)) +
           function("float block_minimum", "", block_minimum) +
           function("int group_scale", ", unsigned group", group_scale) +
           function("int group_minimum", ", unsigned group", group_minimum);
}

}  // namespace

std::string print_cuda_accessor(Format format) {
    std::string source;
    blocks::All::visit(format, [&]<class Accessor>(Accessor) { source = print_accessor<Accessor>(); });
    SKIFF_ASSERT(!source.empty());
    expressions.clear();
    return source;
}

}  // namespace skiff
