#include "engine/deployment.h"

#include <algorithm>
#include <numeric>

#include "base/log.h"
#include "base/strings.h"
#include "device/collective.h"
#include "device/registry.h"
#include "device/remote.h"
#include "engine/expert_help.h"
#include "engine/model_layers.h"

namespace skiff {
namespace {

// "cuda" and "cuda0" are one device.
std::string numbered(std::string_view name) {
    const bool has_number = !name.empty() && name.back() >= '0' && name.back() <= '9';
    return to_lower_ascii(name) + (has_number ? "" : "0");
}

class Deployer {
public:
    Deployer(const TracedModel& traced, const ContextOptions& options)
        : traced_(traced),
          options_(options),
          wanted_(options.placement),
          layers_(traced.model, wanted_.overrides),
          help_(traced.model, options, [this](std::optional<int> device) { return size_for(device); }),
          plan_{std::vector<int>(layers_.count()), std::vector<bool>(layers_.count())} {}

    Result<Deployment> run() && {
        SKIFF_TRY(open_listed());
        SKIFF_TRY(follow_overrides());
        SKIFF_TRY(share_layers());
        SKIFF_TRY(size());
        if (!is_satisfying(sizing_) && options_.device.empty() && wanted_.split_mode == SplitMode::layer &&
            wanted_.shares.empty()) {
            SKIFF_TRY(list_siblings());
            if (listed_.size() > 1) {
                SKIFF_TRY(share_layers());
                SKIFF_TRY(size());
            }
        }
        const bool may_spill = wanted_.gpu_layers == fitted_layers && wanted_.shares.empty() &&
                               (listed_.size() > 1 || !is_host(listed_[0]));
        const bool spills = !is_satisfying(sizing_) && may_spill;
        if (spills) {
            SKIFF_TRY(fit());
            SKIFF_TRY(size());
        }
        if (!sizing_.shortage && help_.is_possible()) {
            SKIFF_TRY(help_.choose_streaming());
            SKIFF_TRY(help_.choose_hot_experts(spills));
            SKIFF_TRY(size());
        }
        if (sizing_.shortage) return *sizing_.shortage;
        report();
        return std::move(*this).without_idle_devices();
    }

private:
    struct Split {
        TensorSplit how;
        SplitModel model;
    };

    bool is_host(int device) const { return devices_[device]->backend() == cpu_backend_name; }

    Result<int> open(const std::string& name) {
        const auto is_it = [&](const std::string& known) { return numbered(known) == numbered(name); };
        if (const auto known = std::ranges::find_if(names_, is_it); known != names_.end())
            return static_cast<int>(known - names_.begin());
        SKIFF_ASSIGN(std::unique_ptr<Device> device, open_device(name, device_options(options_)));
        names_.push_back(name.empty() ? std::string(device->backend()) : name);
        free_bytes_.push_back(device->free_memory());
        SKIFF_TRY(check_reachable(*device));
        help_.add_device(*device);
        devices_.push_back(std::move(device));
        const int index = static_cast<int>(devices_.size()) - 1;
        if (is_host(index)) plan_.host = index;
        return index;
    }

    Status open_host() {
        SKIFF_TRY(open(std::string(cpu_backend_name)));
        return {};
    }

    Status list(const std::string& name) {
        SKIFF_ASSIGN(const int device, open(name));
        if (std::ranges::count(listed_, device) > 0) return fail("the device {} is listed twice", names_[device]);
        const std::vector<int64_t>& margins = wanted_.margins;
        const size_t place = margins.size() == 1 ? 0 : listed_.size();
        if (place < margins.size()) free_bytes_[device] = std::max<int64_t>(0, free_bytes_[device] - margins[place]);
        listed_.push_back(device);
        return {};
    }

    // The other GPUs of the default one's back end.
    std::vector<std::string> siblings() const {
        std::vector<std::string> names = default_devices(devices_[listed_[0]]->backend());
        std::erase(names, numbered(names_[listed_[0]]));
        return names;
    }

    Status list_siblings() {
        for (const std::string& name : siblings()) SKIFF_TRY(list(name));
        return {};
    }

    Status open_listed() {
        if (wanted_.gpu_layers == 0) return list(std::string(cpu_backend_name));
        std::vector<std::string> names = listed_devices(options_.device);
        if (wanted_.split_mode == SplitMode::none) names.resize(1);
        for (const std::string& name : names) SKIFF_TRY(list(name));
        const bool may_add = options_.device.empty() && wanted_.split_mode != SplitMode::none;
        const size_t most = std::max(listed_.size(), may_add && wanted_.margins.size() > 1 ? siblings().size() + 1 : 0);
        if (wanted_.margins.size() > most)
            return fail("--fit-target has {} values, for {} device(s): see -dev", wanted_.margins.size(), most);
        if (may_add && (wanted_.shares.size() > 1 || wanted_.split_mode == SplitMode::tensor))
            SKIFF_TRY(list_siblings());
        if (wanted_.shares.size() > listed_.size())
            return fail("-ts has {} values, for {} device(s): see -dev", wanted_.shares.size(), listed_.size());
        return {};
    }

    Status follow_overrides() {
        for (const TensorOverride& entry : wanted_.overrides) {
            if (!layers_.matches_any_tensor(plan_.overrides.size()))
                log_message(LogLevel::warning, "-ot: no tensor's name matches {}", printable(entry.pattern));
            SKIFF_ASSIGN(const int device, open(entry.device));
            plan_.overrides.push_back(device);
        }
        if (wanted_.cpu_expert_layers == 0) return {};
        if (!layers_.has_experts()) log_message(LogLevel::warning, "the model has no experts to keep on the CPU");
        std::fill_n(plan_.experts_on_host.begin(), std::min(wanted_.cpu_expert_layers, layers_.count()), true);
        return open_host();
    }

    // Of the listed devices, as far as they have any.
    std::vector<TensorSplit::Share> shares() const {
        std::vector<double> sizes(wanted_.shares.begin(), wanted_.shares.end());
        if (std::reduce(sizes.begin(), sizes.end()) == 0 || wanted_.gpu_layers == 0) {
            sizes.clear();
            for (const int device : listed_) sizes.push_back(std::max(1.0, static_cast<double>(free_bytes_[device])));
        }
        const double total = std::reduce(sizes.begin(), sizes.end());
        std::vector<TensorSplit::Share> found;
        for (size_t place = 0; place < sizes.size(); place++)
            if (sizes[place] > 0) found.push_back({listed_[place], sizes[place] / total});
        return found;
    }

    bool splits_tensors() const { return wanted_.split_mode == SplitMode::tensor && shares().size() > 1; }

    // The layers from `first` on go to the listed devices, each getting its share in turn, and the others to the CPU.
    void share_layers_from(int64_t first) {
        constexpr double rounding = 1e-9;
        const int64_t count = layers_.count();
        std::fill_n(plan_.devices.begin(), first, plan_.host);
        double covered = 0;
        int64_t layer = first;
        for (const auto& [device, fraction] : shares()) {
            covered += fraction;
            for (; layer < count && layer - first + rounding < covered * (count - first); layer++)
                plan_.devices[layer] = device;
        }
    }

    Status share_layers() {
        const int64_t count = layers_.count(), asked = wanted_.gpu_layers;
        const int64_t first = asked <= 0 || asked >= count - 1 ? 0 : count - asked;
        if (first > 0) SKIFF_TRY(open_host());
        share_layers_from(first);
        return {};
    }

    // The order of a Collective's additions may depend on the size of a step.
    Status check_joinable() const {
        std::vector<Device*> members;
        for (const auto& share : shares()) members.push_back(devices_[share.device].get());
        const auto* joinable = dynamic_cast<const Joinable*>(members[0]);
        if (!joinable) return fail("{} cannot sum with other devices", members[0]->backend());
        return options_.deterministic ? fail("--deterministic asks for one order") : joinable->can_join(members);
    }

    const RewrittenModel* rewritten() const {
        if (split_) return &split_->model;
        return help_.rewritten() ? &*help_.rewritten() : nullptr;
    }
    // Of the model that runs.
    const Placement& placement() const { return rewritten() ? rewritten()->placement : whole_placement_; }

    Status place() {
        const int count = static_cast<int>(devices_.size());
        std::vector<int> wishes = layers_.wishes(plan_);
        SKIFF_ASSIGN(whole_placement_, place_nodes(traced_.model, wishes, count));
        SKIFF_TRY(help_.place(std::move(wishes), whole_placement_, plan_.host));
        if (splits_tensors()) {
            TensorSplit how = {shares(), whole_placement_.nodes, layers_.overridden_nodes(), count,
                               check_joinable().ok()};
            SKIFF_ASSIGN(SplitModel model, split_tensors(traced_.model, how));
            split_.reset();
            if (model.placement.side_by_side) split_ = {std::move(how), std::move(model)};
        }
        return {};
    }

    Result<Sizing> size_for(std::optional<int> only_device) {
        SKIFF_TRY(place());
        const PlacedModel placed = {rewritten() ? rewritten()->model : traced_.model, placement(), devices_};
        return choose_sizes(traced_, placed, free_bytes_, options_, only_device);
    }

    Status size() {
        SKIFF_ASSIGN(sizing_, size_for(std::nullopt));
        return {};
    }

    // Where tensors are split, what one device takes on weighs on all.
    Result<bool> has_room(int taker) {
        for (const int device : splits_tensors() ? listed_ : std::vector{taker}) {
            if (is_host(device)) continue;  // what it cannot hold has no other place to go
            SKIFF_ASSIGN(const Sizing sizing, size_for(device));
            if (!is_roomy(sizing, options_)) return false;
        }
        return true;
    }

    // The embedding and experts leave first, since a token reads little of them. Whole layers follow only if that is
    // not enough.
    Status fit() {
        SKIFF_TRY(open_host());
        plan_.input_on_host = true;
        const std::vector<bool> kept_on_host = plan_.experts_on_host;
        plan_.experts_on_host.assign(layers_.count(), true);
        bool is_enough = true;
        for (const int device : listed_) {
            SKIFF_ASSIGN(const bool fits, has_room(device));
            is_enough &= fits;
        }
        if (!is_enough) SKIFF_TRY(splits_tensors() ? fill_with_split_layers() : fill_with_layers());
        if (!layers_.has_experts()) return {};
        SKIFF_TRY(place());
        SKIFF_TRY(help_.choose_streaming());
        SKIFF_ASSIGN(const std::vector<int> hot_devices, help_.devices_for_hot_experts());
        for (const int device : listed_) SKIFF_TRY(fill_with_experts(device, kept_on_host));
        SKIFF_TRY(place());
        if (!help_.are_many_on_host()) return {};
        for (int64_t layer = 0; layer < layers_.count(); layer++)
            if (std::ranges::count(hot_devices, plan_.devices[layer]) > 0) plan_.experts_on_host[layer] = true;
        return {};
    }

    // From the output back, each device takes as many as it holds.
    Status fill_with_layers() {
        int64_t left = layers_.count();
        for (auto device = listed_.rbegin(); device != listed_.rend(); ++device) {
            if (is_host(*device)) continue;
            const auto take = [&](int64_t count) {
                std::fill_n(std::fill_n(plan_.devices.begin(), left - count, plan_.host), count, *device);
            };
            SKIFF_ASSIGN(const int64_t count,
                         most_that_pass(left, [&](int64_t tried) { return take(tried), has_room(*device); }));
            take(count);
            left -= count;
        }
        return {};
    }

    Status fill_with_split_layers() {
        const auto take = [&](int64_t count) { share_layers_from(layers_.count() - count); };
        SKIFF_ASSIGN(const int64_t count,
                     most_that_pass(layers_.count(), [&](int64_t tried) { return take(tried), has_room(listed_[0]); }));
        take(count);
        return {};
    }

    Status fill_with_experts(int device, const std::vector<bool>& kept_on_host) {
        std::vector<int64_t> candidates;  // the last first
        for (int64_t layer = layers_.count(); layer-- > 0;)
            if (plan_.devices[layer] == device && !kept_on_host[layer]) candidates.push_back(layer);
        const auto take = [&](int64_t count) {
            for (int64_t i = 0; i < std::ssize(candidates); i++) plan_.experts_on_host[candidates[i]] = i >= count;
        };
        const auto fits = [&](int64_t tried) { return take(tried), has_room(device); };
        // All may fit though fewer do not, since those need room for streamed or hot experts besides.
        SKIFF_ASSIGN(const bool holds_all, fits(std::ssize(candidates)));
        if (holds_all) return {};
        SKIFF_ASSIGN(const int64_t count, most_that_pass(std::ssize(candidates), fits));
        take(count);
        return {};
    }

    // A model that lies whole on the device it was meant for needs no word.
    void report() const {
        const bool is_plain = std::ranges::all_of(
            placement().nodes, [&](int device) { return device == any_device || device == listed_[0]; });
        for (int device = 0; device < std::ssize(devices_); device++) {
            if (!placement().uses(device)) continue;
            const MemoryUse& use = sizing_.memory[device];
            const std::vector<bool> has_part = split_ ? split_->model.has_part[device] : std::vector<bool>();
            log_message(is_plain ? LogLevel::info : LogLevel::notice,
                        "{} has {}{}: {} of weights, {} of cache and {} to work in, of {} free", names_[device],
                        layers_.describe(plan_, whole_placement_, device, has_part), help_.describe(device),
                        format_bytes(use.weight_bytes), format_bytes(use.cache_bytes),
                        format_bytes(use.working.total_bytes), format_bytes(free_bytes_[device]));
        }
        if (wanted_.hot_experts > 0 && placement().offloaded.empty())
            log_message(LogLevel::warning,
                        "--hot-experts: no block has its experts on the CPU and its router on a GPU");
        if (splits_tensors() && !split_)
            log_message(LogLevel::warning, "-sm tensor: nothing here can be split, so the devices get whole layers");
        if (const Status joinable = split_ ? check_joinable() : Status(); !joinable)
            log_message(LogLevel::info, "sums pass through the host: {}", joinable.error().message);
        report_compromises(traced_, options_, sizing_);
    }

    Deployment without_idle_devices() && {
        const Placement& all = placement();
        Deployment deployment = {.placement = all, .sizing = sizing_};
        if (split_) deployment.rewrite = split_->how;
        if (help_.rewritten()) deployment.rewrite = help_.offload();
        Placement& kept = deployment.placement;
        kept.holds.clear();
        deployment.sizing.memory.clear();
        for (int device = 0; device < std::ssize(devices_); device++) {
            if (!all.uses(device)) continue;
            for (std::vector<int>* list : {&kept.nodes, &kept.joined})
                std::ranges::replace(*list, device, static_cast<int>(deployment.devices.size()));
            deployment.devices.push_back(std::move(devices_[device]));
            kept.holds.push_back(all.holds[device]);
            deployment.sizing.memory.push_back(sizing_.memory[device]);
        }
        return deployment;
    }

    const TracedModel& traced_;
    const ContextOptions& options_;
    const PlacementOptions& wanted_;
    ModelLayers layers_;
    ExpertHelp help_;

    // By device, in the order in which they were opened.
    std::vector<std::unique_ptr<Device>> devices_;
    std::vector<std::string> names_;
    std::vector<int64_t> free_bytes_;  // less the margins
    std::vector<int> listed_;          // those that share the layers

    LayerPlan plan_;
    Placement whole_placement_;
    std::optional<Split> split_;
    Sizing sizing_;
};

}  // namespace

std::vector<std::string> listed_devices(std::string_view list) {
    const std::vector<std::string_view> names = split(list, ',');
    return {names.begin(), names.end()};
}

Result<ModelGraph> prepare_for(const Rewrite& rewrite, ModelGraph model) {
    if (const auto* split = std::get_if<TensorSplit>(&rewrite)) {
        SKIFF_ASSIGN(SplitModel parts, split_tensors(model, *split));
        return std::move(parts.model);
    }
    if (const auto* offload = std::get_if<ExpertOffload>(&rewrite)) {
        SKIFF_ASSIGN(RewrittenModel offloaded, offload_experts(model, *offload));
        return std::move(offloaded.model);
    }
    return model;
}

Result<Deployment> plan_deployment(const TracedModel& traced, const ContextOptions& options) {
    return Deployer(traced, options).run();
}

}  // namespace skiff
