#include "kernels/spirv/module.h"

#include <algorithm>

namespace skiff::spirv {
namespace {

Words joined(Words first, const Words& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

}  // namespace

Words with_text(Words before, std::string_view text) {
    const size_t start = before.size();
    before.resize(start + text.size() / 4 + 1);
    for (size_t i = 0; i < text.size(); i++) before[start + i / 4] |= uint32_t{uint8_t(text[i])} << i % 4 * 8;
    return before;
}

void Module::add(Section section, spv::Op op, const Words& operands) {
    Words& words = sections_[static_cast<int>(section)];
    words.push_back(static_cast<uint32_t>(operands.size() + 1) << spv::WordCountShift | op);
    words.insert(words.end(), operands.begin(), operands.end());
}

void Module::require(spv::Capability capability, std::string_view extension) {
    if (std::ranges::count(capabilities_, capability) > 0) return;
    capabilities_.push_back(capability);
    add(Section::capabilities, spv::OpCapability, {capability});
    if (!extension.empty()) add(Section::extensions, spv::OpExtension, with_text({}, extension));
}

Id Module::type(spv::Op op, const Words& operands) {
    const auto [entry, is_new] = declared_.try_emplace(joined({op}, operands), next_id_);
    if (is_new) add(Section::globals, op, joined({new_id()}, operands));
    return entry->second;
}

Id Module::constant(spv::Op op, Id type, const Words& operands) {
    const auto [entry, is_new] = declared_.try_emplace(joined({op, type}, operands), next_id_);
    if (is_new) value(op, type, operands, Section::globals);
    return entry->second;
}

Id Module::value(spv::Op op, Id type, const Words& operands, Section section) {
    const Id result = new_id();
    add(section, op, joined({type, result}, operands));
    return result;
}

Words Module::finish() const {
    constexpr uint32_t version_1_5 = 0x10500, generator = 0, schema = 0;
    Words binary = {spv::MagicNumber, version_1_5, generator, next_id_, schema};
    for (const Words& section : sections_) binary.insert(binary.end(), section.begin(), section.end());
    return binary;
}

}  // namespace skiff::spirv
