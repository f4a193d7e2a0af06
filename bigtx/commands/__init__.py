"""One module for each command or family of commands. Each finds its inputs, calls a method and commits an output."""
