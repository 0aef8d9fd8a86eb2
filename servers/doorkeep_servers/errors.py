class ToolError(Exception):
    """A tool call failed. The message is for the model, and states the cause and then the remedy."""
