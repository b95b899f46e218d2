"""What differs between Linux, macOS and Windows. No other part of the product asks which it runs on."""
