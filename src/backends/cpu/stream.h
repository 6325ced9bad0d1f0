#pragma once

#include "base/thread_pool.h"
#include "device/device.h"

namespace skiff::cpu {

// A stream that does each piece of work before the call returns.
std::unique_ptr<Stream> make_stream(ThreadPool& pool);

}  // namespace skiff::cpu
