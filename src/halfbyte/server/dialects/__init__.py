"""The APIs that clients speak. Each module has its `routes`."""
