// Workers' devices, as a back end of this process.
#pragma once

#include "remote/client.h"

namespace skiff::remote {

constexpr std::string_view backend_name = "rpc";

Result<std::unique_ptr<Device>> open_remote_device(const WorkerAccess& access, int index, const DeviceOptions& options);

// Asks each worker for its devices, and makes them those of the back end, in order. It is for one thread, while no
// other opens a device.
Status register_workers(std::span<const WorkerAccess> workers);
int worker_device_count();

}  // namespace skiff::remote
