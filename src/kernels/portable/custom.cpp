#include "kernels/portable/kernels.h"
#include "kernels/script.h"

namespace skiff::portable {

Launches build(const op::Custom& op, const Job& job) {
    const auto& script = static_cast<const Script&>(*op.kernel);
    Launch launch(job, "custom", static_cast<int>(script.definition().group_size));
    SKIFF_ASSERT(script.record(workgroup_index()));
    PortableLaunch made = launch.finish(script.definition().groups);
    for (int slot = 0; slot < std::ssize(job.node.inputs); slot++) made.arguments.push_back({Argument::input, slot});
    made.arguments.push_back({Argument::output});
    return {std::move(made)};
}

}  // namespace skiff::portable
