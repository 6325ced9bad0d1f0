#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <string>

namespace skiff::hub {

// A file open for reading and appending, created if need be. On failure get() is negative and errno says why.
class Descriptor {
public:
    explicit Descriptor(const std::string& path)
        : number_(open(path.c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666)) {}
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor() {
        if (number_ >= 0) close(number_);
    }

    int get() const { return number_; }

private:
    int number_;
};

}  // namespace skiff::hub
