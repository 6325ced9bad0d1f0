// The commands of the `skiff` program. Each lives in NAME_command.cpp and has a row in main.cpp.
#pragma once

#include <memory>

#include "base/result.h"
#include "cli/flags.h"

namespace skiff::cli {

class Command {
public:
    virtual ~Command() = default;

    virtual void declare(Flags& flags) = 0;
    // Called once the flags are set. An error becomes the program's one message and exit code 1.
    virtual Status run() = 0;
};

std::unique_ptr<Command> make_bench_command();
std::unique_ptr<Command> make_check_command();
std::unique_ptr<Command> make_convert_command();
std::unique_ptr<Command> make_devices_command();
std::unique_ptr<Command> make_embed_command();
std::unique_ptr<Command> make_finetune_command();
std::unique_ptr<Command> make_imatrix_command();
std::unique_ptr<Command> make_inspect_command();
std::unique_ptr<Command> make_logits_command();
std::unique_ptr<Command> make_perplexity_command();
std::unique_ptr<Command> make_quantize_command();
std::unique_ptr<Command> make_rerank_command();
std::unique_ptr<Command> make_run_command();
std::unique_ptr<Command> make_serve_command();
std::unique_ptr<Command> make_split_command();
std::unique_ptr<Command> make_tokenize_command();
std::unique_ptr<Command> make_tune_command();
std::unique_ptr<Command> make_worker_command();

}  // namespace skiff::cli
