"""The terminal output and prompts that the commands share."""
