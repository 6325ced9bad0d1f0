#include "ggml_rpc/protocol.h"

#include <vector>

#include "base/strings.h"

namespace skiff::ggml_rpc {
namespace {

// In the order of their numbers, which is the same in all three versions.
constexpr std::string_view op_names =
    "NONE DUP ADD ADD_ID ADD1 ACC SUB MUL DIV SQR SQRT LOG SIN COS SUM SUM_ROWS CUMSUM MEAN ARGMAX COUNT_EQUAL "
    "REPEAT REPEAT_BACK CONCAT SILU_BACK NORM RMS_NORM RMS_NORM_BACK GROUP_NORM L2_NORM MUL_MAT MUL_MAT_ID OUT_PROD"
    " SCALE SET CPY CONT RESHAPE VIEW PERMUTE TRANSPOSE GET_ROWS GET_ROWS_BACK SET_ROWS DIAG DIAG_MASK_INF "
    "DIAG_MASK_ZERO SOFT_MAX SOFT_MAX_BACK ROPE ROPE_BACK CLAMP CONV_TRANSPOSE_1D IM2COL IM2COL_BACK IM2COL_3D "
    "COL2IM_1D CONV_2D CONV_3D CONV_2D_DW CONV_TRANSPOSE_2D POOL_1D POOL_2D POOL_2D_BACK UPSCALE PAD PAD_REFLECT_1D"
    " ROLL ARANGE TIMESTEP_EMBEDDING ARGSORT TOP_K LEAKY_RELU TRI FILL FLASH_ATTN_EXT FLASH_ATTN_BACK SSM_CONV "
    "SSM_SCAN WIN_PART WIN_UNPART GET_REL_POS ADD_REL_POS RWKV_WKV6 GATED_LINEAR_ATTN RWKV_WKV7 SOLVE_TRI "
    "GATED_DELTA_NET LIGHTNING_INDEXER DSV4_HC_COMB DSV4_HC_PRE DSV4_HC_POST UNARY MAP_CUSTOM1 MAP_CUSTOM2 "
    "MAP_CUSTOM3 CUSTOM CROSS_ENTROPY_LOSS CROSS_ENTROPY_LOSS_BACK OPT_STEP_ADAMW OPT_STEP_SGD GLU";
constexpr std::string_view unary_names =
    "ABS SGN NEG STEP TANH ELU RELU SIGMOID GELU GELU_QUICK SILU HARDSWISH HARDSIGMOID EXP EXPM1 SOFTPLUS GELU_ERF "
    "XIELU FLOOR CEIL ROUND TRUNC";
constexpr std::string_view gated_names = "REGLU GEGLU SWIGLU SWIGLU_OAI GEGLU_ERF GEGLU_QUICK SWIGLU_CLAMP";

constexpr size_t name_bytes = 64;

Result<std::string_view> name_in(const std::vector<std::string_view>& names, int64_t number, std::string_view kind) {
    if (number < 0 || number >= std::ssize(names)) return fail("{} number {} is unknown", kind, number);
    return names[number];
}

}  // namespace

std::span<const std::byte> Fields::skip(size_t bytes) {
    SKIFF_ASSERT(bytes <= rest_.size());
    const std::span<const std::byte> skipped = rest_.first(bytes);
    rest_ = rest_.subspan(bytes);
    return skipped;
}

WireTensor Fields::take_tensor() {
    WireTensor tensor = {};
    tensor.id = take<uint64_t>();
    tensor.type = take<uint32_t>();
    tensor.buffer = take<uint64_t>();
    for (uint32_t& size : tensor.sizes) size = take<uint32_t>();
    for (uint32_t& stride : tensor.strides) stride = take<uint32_t>();
    tensor.op = take<uint32_t>();
    for (int32_t& parameter : tensor.parameters) parameter = take<int32_t>();
    tensor.flags = take<uint32_t>();
    for (uint64_t& source : tensor.sources) source = take<uint64_t>();
    skip(2 * sizeof(uint64_t));  // what it is a view of, and where: the address already says so
    tensor.address = take<uint64_t>();
    const std::string_view name(reinterpret_cast<const char*>(skip(name_bytes).data()), name_bytes);
    tensor.name = name.substr(0, name.find('\0'));
    skip(sizeof(uint32_t));  // from version 5.1, how many nodes use it
    return tensor;
}

Result<CommandInfo> describe(Command command, Version version) {
    constexpr int64_t device = 4, number = 8, tensor = wire_tensor_bytes;
    switch (command) {
        case Command::alloc_buffer: return CommandInfo{"ALLOC_BUFFER", device + number};
        case Command::get_alignment: return CommandInfo{"GET_ALIGNMENT", device};
        case Command::get_max_size: return CommandInfo{"GET_MAX_SIZE", device};
        case Command::buffer_get_base: return CommandInfo{"BUFFER_GET_BASE", number};
        case Command::free_buffer: return CommandInfo{"FREE_BUFFER", number};
        case Command::buffer_clear: return CommandInfo{"BUFFER_CLEAR", number + 1};
        case Command::set_tensor: return CommandInfo{"SET_TENSOR", tensor + version.has_cache_flag() + number, true};
        case Command::set_tensor_hash: return CommandInfo{"SET_TENSOR_HASH", tensor + 2 * number};
        case Command::get_tensor: return CommandInfo{"GET_TENSOR", tensor + 2 * number};
        case Command::copy_tensor: return CommandInfo{"COPY_TENSOR", 2 * tensor};
        case Command::graph_compute: return CommandInfo{"GRAPH_COMPUTE", device, true};
        case Command::get_device_memory: return CommandInfo{"GET_DEVICE_MEMORY", device};
        case Command::init_tensor: return CommandInfo{"INIT_TENSOR", tensor};
        case Command::get_alloc_size: return CommandInfo{"GET_ALLOC_SIZE", device + (1 + max_sources) * tensor};
        case Command::hello: return CommandInfo{"HELLO", transport_offer_bytes};
        case Command::device_count: return CommandInfo{"DEVICE_COUNT", 0};
        case Command::graph_recompute: return CommandInfo{"GRAPH_RECOMPUTE", device};
        case Command::memset_tensor: return CommandInfo{"MEMSET_TENSOR", tensor + 2 * number + 1};
    }
    return fail("command {} is not in version {} of ggml's protocol", static_cast<int>(command), version.major);
}

Result<std::string_view> op_of(const WireTensor& tensor) {
    static const auto ops = split(op_names, ' '), unary = split(unary_names, ' '), gated = split(gated_names, ' ');
    SKIFF_ASSIGN(const std::string_view op, name_in(ops, tensor.op, "op"));
    if (op == "UNARY" || op == "GLU") return name_in(op == "GLU" ? gated : unary, tensor.parameters[0], op);
    return op;
}

}  // namespace skiff::ggml_rpc
