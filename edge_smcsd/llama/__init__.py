"""The only importer of llama_cpp. It checks first whatever would make llama.cpp abort the process."""
