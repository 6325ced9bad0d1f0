// Stands in for the rest of this folder in a build without UCX's headers.
#include "remote/fast_path.h"

namespace skiff::remote {

Result<std::unique_ptr<FastEnd>> open_ucx(bool /*is_local*/) { return fail("built without UCX (libucx-dev)"); }

}  // namespace skiff::remote
