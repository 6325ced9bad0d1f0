// The flags that bring in other machines' devices.
#pragma once

#include <string>
#include <vector>

#include "cli/flags.h"

namespace skiff::cli {

class WorkerFlags {
public:
    void declare(Flags& flags);

    // Asks the workers for their devices, which then have the names rpc0, rpc1 and so on.
    Status connect() const;
    // For a model without -dev: those, and then this machine's GPUs. Empty without workers.
    std::string default_list() const;
    // For a command that takes one device: the first of those, or likewise empty.
    std::string default_device() const;

private:
    std::vector<std::string> addresses_;
    std::string key_, authority_;
};

// --rpc-key and --rpc-key-file, for both ends.
void declare_worker_key(Flags& flags, std::string& key);
Flag::Setter reading_pem_into(std::string& target);

}  // namespace skiff::cli
