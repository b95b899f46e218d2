"""Where models run: RPC workers, memory on each device, and devices that are set up to be slow."""
