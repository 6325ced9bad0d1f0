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
        if (target.name == "amx" && !target.supported && cpu::choose_target("avx512")) {
            AmxModel::install();
            target.supported = true;
        }
#endif
        return target;
    }
};

#define RUN_ON_EVERY_TARGET(suite)                                                                              \
    INSTANTIATE_TEST_SUITE_P(Cpu, suite,                                                                        \
                             testing::ValuesIn(::skiff::cpu::targets().begin(), ::skiff::cpu::targets().end()), \
                             testing::PrintToStringParamName())

}  // namespace skiff::test
