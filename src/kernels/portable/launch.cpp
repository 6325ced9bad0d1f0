#include "kernels/portable/launch.h"

namespace skiff::portable {

Launch::Launch(const Job& job, std::string name, int workgroup_size)
    : job_(job), recording_(std::move(name), workgroup_size, {job.gpu.subgroup_size, job.gpu.matrix_tiles}) {}

U32 Launch::real_size(const Dim& dim) {
    if (!dim.is_symbol()) return dim.size;
    if (!counts_) counts_ = bind<Input<I32>>({Argument::counts});
    return U32((*counts_)[static_cast<int>(dim.symbol)]);
}

PortableLaunch Launch::finish(int64_t workgroups, int layers) {
    workgroups = std::max<int64_t>(workgroups, 1);
    const int64_t y = ceil_div(workgroups, max_grid_side), x = ceil_div(workgroups, y);
    if (y > max_grid_side || layers > max_grid_side || recording_.has_overflowed()) return {};
    return {std::make_shared<const Program>(recording_.finish()),
            {static_cast<uint32_t>(x), static_cast<uint32_t>(y), static_cast<uint32_t>(layers)},
            std::move(arguments_)};
}

PortableLaunch Launch::for_each(const Dim& first, int64_t items, const std::function<void(Index)>& body) {
    const Index item = Index(workgroup_index()) * workgroup_size() + invocation();
    when(item < Index(real_size(first)) * items, [&] { body(item); });
    return finish(ceil_div(first.bound(job_.bounds) * items, workgroup_size()));
}

U32 workgroup_index() { return workgroup_id(1) * workgroup_count(0) + workgroup_id(0); }

}  // namespace skiff::portable
