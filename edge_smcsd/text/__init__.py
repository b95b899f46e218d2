"""Text in and out: messages, chat templates, schemas, stop strings, reasoning and tool calls."""
