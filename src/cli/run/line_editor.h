#pragma once

#include <histedit.h>

#include <memory>
#include <optional>
#include <string>

#include "base/result.h"

namespace skiff::cli {

// Reads messages from the terminal, with editing and history.
class LineEditor {
public:
    static Result<std::unique_ptr<LineEditor>> open();
    LineEditor(const LineEditor&) = delete;
    LineEditor& operator=(const LineEditor&) = delete;
    ~LineEditor();

    // A final backslash continues the message on the next line, and pasted lines stay together.
    // Nothing after Ctrl-D, or after a signal that DeferSignals holds.
    std::optional<std::string> read();

private:
    LineEditor() = default;
    static char* prompt_of(EditLine* editor);

    std::FILE* screen_ = nullptr;
    EditLine* editor_ = nullptr;
    History* history_ = nullptr;
    std::string prompt_;
};

}  // namespace skiff::cli
