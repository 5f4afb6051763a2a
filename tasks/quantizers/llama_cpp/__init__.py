"""llama.cpp as a quantizer: convert, measure importance, quantize."""
