// Continues a text: complete HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"
#include <iostream>
#include <skiff.hpp>

int main(int argc, char** argv) try {
    if (argc != 3) {
        std::cerr << "usage: " << argv[0] << " MODEL TEXT\n";
        return 2;
    }
    skiff::Model model(argv[1]);
    skiff::GenerateOptions options;
    options.max_tokens = 32;
    options.temperature = 0.0F;
    for (const skiff::Piece& piece : model.generate(argv[2], options)) std::cout << piece.text << std::flush;
    std::cout << '\n';
} catch (const skiff::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
