"""Models as other programs know them: Hugging Face folders, the hub, and GGUF."""
