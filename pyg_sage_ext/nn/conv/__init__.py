"""The `MessagePassing` layers, one in each file."""
