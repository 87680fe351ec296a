"""Other libraries' environments and tools, as tasks and tools."""
