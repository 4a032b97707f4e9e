"""The subcommands. Each is a function whose parameters are its flags, and imports torch only when it runs."""
