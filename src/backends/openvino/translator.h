// What the translations of single ops share.
#pragma once

#include <map>

#include "backends/openvino/translation.h"

namespace skiff::openvino {

using PlaceKey = std::pair<Location::Space, int64_t>;
inline PlaceKey key_of(Location place) { return {place.space, place.position}; }

class Translator {
public:
    explicit Translator(const Bindings& bindings) : bindings_(bindings) {}

    Status add(const Step& step);
    Translation finish() && { return std::move(made_); }

    // Each gives its op's outputs.
    std::vector<Port> say(const op::Copy& copy);
    std::vector<Port> say(const op::Concat& concat);
    std::vector<Port> say(const op::Elementwise& elementwise);
    std::vector<Port> say(const op::Sum& sum);
    std::vector<Port> say(const op::Gather& gather);
    std::vector<Port> say(const op::MatMul& product);
    std::vector<Port> say(const op::HeadMatMul& product);
    std::vector<Port> say(const op::Route& route);
    std::vector<Port> say(const op::ExpertMatMul& product);
    std::vector<Port> say(const op::Rope& rope);
    std::vector<Port> say(const op::Hadamard& hadamard);
    std::vector<Port> say(const op::Shortlist& shortlist);
    std::vector<Port> say(const op::CacheWrite& write);
    std::vector<Port> say(const op::Attention& attention);

private:
    struct Held {
        Port port;
        Sizes sizes;
    };
    struct Written {
        Port rows;
        Location slots;
    };

    bool has(int slot) const { return static_cast<bool>(step_->node.inputs[slot]); }
    const TensorType& type(int slot) const { return step_->node.inputs[slot].type; }
    Port input(int slot);                      // floats of any width as f32
    Port input(int slot, const Sizes& sizes);  // reshaped
    Port matrix(int slot, int64_t index);      // of a weight in any format, as f32[rows, width]
    static Sizes sizes_of(const TensorType& type);

    Port best_groups_only(Port keys, const op::Route& route);
    PlaneGroup& group_of_keys();
    Port rows_of_plane(int slot, PlaneGroup& group);
    Port mask_for(const op::Attention& attention, PlaneGroup& group);

    const Bindings& bindings_;
    const Step* step_ = nullptr;
    Translation made_;
    Ir& ir_ = made_.ir;
    // By place, since a schedule has no views: what was last put there.
    std::map<PlaceKey, Held> values_;
    std::map<PlaceKey, Written> written_;
    std::map<PlaceKey, Port> planes_;
    std::map<int, Port> parameters_;  // those that several ops share, by index
};

}  // namespace skiff::openvino
