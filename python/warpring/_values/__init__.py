"""From Python's values to memory and back. No framework is imported until a value or a message needs it."""
