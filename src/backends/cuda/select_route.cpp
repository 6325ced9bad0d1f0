// Sizes router_logits.cu and route.cu.
#include "backends/cuda/select.h"
#include "base/numeric.h"

namespace skiff::cuda {
namespace {

using op::Route;

constexpr int threads = 128;

Launch logits_launch(const Node& node, Source source, int64_t tokens, int64_t experts) {
    const std::optional<op::Norm>& norm = node.as<Route>()->norm;
    // Few tokens spread over many blocks; many share their loads.
    const int64_t side = tokens >= 64 ? 8 : 1;
    source.set("COLUMNS", node.inputs[Route::x].type.width()).set("TOKENS", side).set("ROWS", side);
    source.set("NORM", norm.has_value()).set("NORM_WEIGHT", static_cast<bool>(node.inputs[Route::norm_weight]));
    Launch launch = source.set_float("EPSILON", norm ? norm->epsilon : 0).launch("router_logits", threads);
    launch.blocks = {ceil_div(experts, side), ceil_div(tokens, side), 1};
    launch.parameters = {
        counts(),  input(Route::x), input(Route::router), input(Route::router_bias), input(Route::norm_weight),
        scratch(0)};
    return launch;
}

}  // namespace

std::optional<Kernel> select_route(const Node& node, const Bounds& bounds) {
    const Route& route = *node.as<Route>();
    const Value &x = node.inputs[Route::x], &router = node.inputs[Route::router];
    if (route.used > 32 || route.groups > 32 || node.inputs[Route::table]) return std::nullopt;
    if (router && (router.type.format != Format::f32 || router.type.width() % 4 != 0)) return std::nullopt;
    const int64_t tokens = x.type.shape[0].bound(bounds), experts = router ? router.type.size(0) : x.type.width();

    Source source;
    source.count("token_count", x.type.shape[0]).set("EXPERTS", experts).set("THREADS", threads);
    std::vector<Launch> launches;
    if (router) launches.push_back(logits_launch(node, source, tokens, experts));
    if (router && launches[0].blocks[1] > max_grid_side) return std::nullopt;

    source.set("USED", route.used)
        .set("SCORING", route.scoring)
        .set("BIAS", static_cast<bool>(node.inputs[Route::bias]));
    source.set("GROUPS", route.groups).set("GROUPS_USED", route.groups_used).set("NORMALIZE", route.normalize);
    source.set_float("SCALE", route.scale).set_float("MIN_SUM", Route::min_sum);
    Launch& choose = launches.emplace_back(source.launch("route", threads));
    choose.blocks[0] = ceil_div(tokens, threads / 32);
    choose.parameters = {counts(),           router ? scratch(0) : input(Route::x),
                         input(Route::bias), input(Route::factors),
                         output(Route::ids), output(Route::weights)};
    return Kernel{"route", router ? tokens * experts * 4 : 0, launches};
}

}  // namespace skiff::cuda
