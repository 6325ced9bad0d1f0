#include "cli/worker_flags.h"

#include <algorithm>

#include "base/strings.h"
#include "base/text_file.h"
#include "remote/device.h"

namespace skiff::cli {
namespace {

Status check_address(std::string_view address) {
    const size_t colon = address.rfind(':');
    if (colon != std::string_view::npos && colon > 0 && address.find_first_of("/?#@ ") == std::string_view::npos &&
        parse_integer(address.substr(colon + 1), 1, UINT16_MAX))
        return {};
    return fail("'{}' is not like HOST:PORT", address);
}

}  // namespace

void declare_worker_key(Flags& flags, std::string& key) {
    flags.text("--rpc-key", "KEY", "The secret that a worker and its clients share", key);
    flags.value("--rpc-key-file", "FILE", "The same, from the first line of a file",
                [&key](const std::string& path) -> Status {
                    SKIFF_ASSIGN(const std::string text, read_text_file(path));
                    key = split(text, '\n')[0];
                    return key.empty() ? fail("there is no key in it") : Status();
                });
}

Flag::Setter reading_pem_into(std::string& target) {
    return [&target](const std::string& path) -> Status {
        SKIFF_ASSIGN(target, read_text_file(path));
        return target.find("-----BEGIN ") == std::string::npos ? fail("{} is not in PEM", path) : Status();
    };
}

void WorkerFlags::declare(Flags& flags) {
    flags.group("Workers");
    flags.value("-rpc, --rpc", "HOST:PORT,...", "Use the devices of these 'skiff worker's, as rpc0, rpc1 and so on",
                [this](const std::string& text) -> Status {
                    addresses_.clear();
                    for (const std::string_view address : split(text, ',')) {
                        SKIFF_TRY(check_address(address));
                        if (std::ranges::count(addresses_, address) > 0) return fail("{} is listed twice", address);
                        addresses_.emplace_back(address);
                    }
                    return {};
                });
    declare_worker_key(flags, key_);
    flags.value("--rpc-ca", "FILE", "Use TLS, and trust the certificates in this file", reading_pem_into(authority_));
}

Status WorkerFlags::connect() const {
    if (addresses_.empty())
        return key_.empty() && authority_.empty() ? Status() : fail("no worker is named: see --rpc");
    std::vector<remote::WorkerAccess> workers;
    workers.reserve(addresses_.size());
    for (const std::string& address : addresses_) workers.push_back({address, key_, authority_});
    return remote::register_workers(workers);
}

std::string WorkerFlags::default_list() const {
    if (addresses_.empty()) return "";
    std::string list;
    for (int index = 0; index < remote::worker_device_count(); index++)
        list += fmt::format("{}{}{}", index > 0 ? "," : "", remote::backend_name, index);
    if (const auto own = open_device("", {.threads = 1}); own && (*own)->backend() != cpu_backend_name)
        for (const std::string& name : default_devices((*own)->backend())) list += "," + name;
    return list;
}

std::string WorkerFlags::default_device() const { return addresses_.empty() ? "" : std::string(remote::backend_name); }

}  // namespace skiff::cli
