// Tests that run on each instruction set of this processor, and on AMX by its model.
#pragma once

#include "backends/cpu/backend.h"
#include "support/amx_model.h"
#include "support/test_support.h"

namespace skiff::cpu {

inline void PrintTo(const Target& target, std::ostream* stream) { *stream << target.name; }  // NOLINT: GoogleTest's

}  // namespace skiff::cpu

namespace skiff::test {

class OnEveryTarget : public testing::TestWithParam<cpu::Target> {
protected:
    void SetUp() override {
        if (!target().supported) GTEST_SKIP() << "this processor does not have " << target().name;
    }

    static cpu::Target target() {
        cpu::Target target = GetParam();
#ifdef __x86_64__
        if (target.name == "amx" && !target.supported && can_run("avx512")) {
            AmxModel::install();
            target.supported = true;
        }
#endif
        target.supported |= can_run(target.name);
        return target;
    }

private:
    static bool can_run(std::string_view name) {
#ifdef SKIFF_EMULATED_VNNI
        if (name == "avx512") return can_run("avx512bw");
        if (name == "avxvnni") return can_run("avx2");
#endif
        return static_cast<bool>(cpu::choose_target(name));
    }
};

#define RUN_ON_EVERY_TARGET(suite)                                                                              \
    INSTANTIATE_TEST_SUITE_P(Cpu, suite,                                                                        \
                             testing::ValuesIn(::skiff::cpu::targets().begin(), ::skiff::cpu::targets().end()), \
                             testing::PrintToStringParamName())

}  // namespace skiff::test
