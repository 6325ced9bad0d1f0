file(GLOB names RELATIVE ${FOLDER} ${FOLDER}/*.cu ${FOLDER}/*.cuh)
set(entries "")
foreach(name IN LISTS names)
    file(READ ${FOLDER}/${name} text)
    string(APPEND entries "{\"${name}\", R\"kernel(${text})kernel\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"backends/cuda/compiler.h\"
std::span<const skiff::cuda::KernelFile> skiff::cuda::kernel_files() {
    static constexpr KernelFile files[] = {${entries}};
    return files;
}
")
