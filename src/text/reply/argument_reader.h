// Turns one call's arguments into JSON as they come.
#pragma once

#include <memory>
#include <string>

#include "text/reply/cursor.h"
#include "text/reply/syntax.h"

namespace skiff {

class ArgumentReader {
public:
    // The style and the types must outlive it.
    static std::unique_ptr<ArgumentReader> create(const ReplyStyle& style, const ArgumentTypes& types);
    virtual ~ArgumentReader() = default;

    // Takes what is certain, and appends its JSON. True once the arguments are over.
    virtual bool read(ReplyCursor& in, std::string& json) = 0;
};

}  // namespace skiff
