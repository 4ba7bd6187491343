"""GGUF models, through the low-level bindings of llama-cpp-python."""
