#pragma once

#include <nlohmann/json.hpp>

#include "skiff.h"

struct skiff_conversation {
    nlohmann::ordered_json messages = nlohmann::ordered_json::array();
};
