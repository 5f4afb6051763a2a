"""The engine that runs GGUF files with llama.cpp's own kernels."""
